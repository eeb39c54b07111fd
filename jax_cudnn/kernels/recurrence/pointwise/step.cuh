// One unit's step in either pass of a cell with no stage. In the backward pass, `States` holds the
// states' gradients.
#pragma once

#include "recurrence/backward_rows.cuh"
#include "recurrence/forward_rows.cuh"

namespace pointwise {

using Rows = Conditional<kLayer.is_backward, backward::Rows, forward::Rows>;

constexpr int PlanesOf(Role role) { return kLayer.lists[role].PresentPlanes(); }

// The number of values that a thread loads for a step, or 1 if that is more.
constexpr int kStepValues =
    IntMax(Cell::kScalars + (kLayer.is_backward
                                 ? PlanesOf(kSums) + PlanesOf(kOldStates) + PlanesOf(kOutputs)
                                 : PlanesOf(kInputs)),
           1);

// These are templates, so that only the branch for this pass is compiled.
template <bool kSaves, role::Rows R>
void Step(R& rows, const typename R::Inputs& inputs, States& states) {
  if constexpr (kLayer.is_backward) {
    Cell::Slopes slopes;
    Cell::Stepped dto;
    Cell::Held held;
    rows.Linearize(0, 0, inputs, slopes, dto);
    Copy<Cell::kStates>(states[0][0], dto.state);
    const Cell::Point dat[] = {Cell::Transpose(slopes, dto, held)};
    Copy<Cell::kStates>(dat[0].old, states[0][0]);
    if (kSaves) rows.Save(0, dat);
  } else {
    const Cell::Point at[] = {rows.PointOf(0, 0, inputs, states)};
    const Cell::Stepped to[] = {Cell::Step(at[0])};
    Copy<Cell::kStates>(to[0].state, states[0][0]);
    if (kSaves) rows.Save(0, at, to);
  }
  if (kSaves) rows.AdvanceStores();
}

// Starts to load the first `count` steps of a run.
template <int kRun, role::Rows R>
void LoadRun(R& rows, typename R::Inputs (&run)[kRun], int count, bool prefetches = false) {
#pragma unroll
  for (int i = 0; i < kRun; ++i) {
    if (prefetches && i + kPrefetchSteps < count) rows.Prefetch(0);
    if (i < count) rows.Load(0, run[i]), rows.AdvanceLoads();
  }
}

// `total(sum)` may add other threads' sums to this one's, and says whether to write it.
template <role::Rows R, typename Function>
void WriteOutSums(R& rows, Function total) {
  if constexpr (kLayer.is_backward && Cell::kConstants > 0) {
    bool writes;
    ForEach<0, Cell::kConstants>([&]<int n> { writes = total(rows.ConstantGradient(n)); });
    if (writes) rows.WriteOutSums();
  }
}

}  // namespace pointwise
