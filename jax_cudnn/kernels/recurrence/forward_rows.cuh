// What a cell thread reads and writes at each step of the forward pass.
#pragma once

#include "recurrence/roles.cuh"
#include "recurrence/states.cuh"

namespace forward {

class Rows {
 public:
  struct Inputs {
    Sequences<kInputs>::Loaded inputs;
    Scalars<Cell::kScalars>::Loaded scalars;
    Flags::Loaded flags;
  };

  Rows(const Arguments& arguments, const Place& at) : arguments_(arguments), at_(at) {
    if (!at.InBounds(0)) return;
    const float* biases = arguments.biases + Network(arguments) * kOwnSums * kHidden;
#pragma unroll
    for (int i = 0; i < kOwnSums * kUnits; ++i)
      biases_[i % kUnits][i / kUnits] = biases[i / kUnits * kHidden + at.unit + i % kUnits];
  }

  void Load(int group, Inputs& inputs) const {
    inputs_.Load(group, inputs.inputs);
    scalars_.Load(group, inputs.scalars);
    inputs.flags = flags_.Load(group);
  }

  void Prefetch(int group) const {
    inputs_.Prefetch(group), scalars_.Prefetch(group), flags_.Prefetch(group);
  }

  void AdvanceLoads(int steps = 1) {
    inputs_.Advance(steps), scalars_.Advance(steps), flags_.Advance(steps);
  }

  Flags::Step FlagsOf(const Inputs& inputs) const { return flags_.Decode(inputs.flags); }

  // A unit's values before any stage has added to its sums.
  Cell::Point PointOf(int group, int u, const Inputs& inputs, const States& states) const {
    Cell::Point point = {};
    inputs.inputs.Unpack(u, point.sums);
#pragma unroll
    for (int n = 0; n < Cell::kSums; ++n) {
      const float input = n < Cell::kInputGates ? point.sums[n] : -0.f;
      point.sums[n] = n < kOwnSums ? input + biases_[u][n] : input;
    }
    Copy<Cell::kStates>(states[group][u], point.old);
    Copy<Cell::kScalars>(inputs.scalars, point.scalars);
    Copy<Cell::kConstants>(constants_[group][u], point.constants);
    return point;
  }

  void Save(int group, const Cell::Point (&at)[kUnits], const Cell::Stepped (&to)[kUnits]) const {
    outputs_.Store(group, [&](int n, int u) { return to[u].outputs[n]; });
    old_states_.Store(group, [&](int n, int u) { return at[u].old[n]; });
    sums_.Store(group, [&](int n, int u) { return at[u].sums[n]; });
    if (kLayer.is_training && at_.unit == 0)
      totals_.Store(group, [&](int n, int) { return at[0].sums[Cell::kSums + n]; });
  }

  void SaveZeros(int group) const {
    outputs_.StoreZeros(group), old_states_.StoreZeros(group), sums_.StoreZeros(group);
  }

  void AdvanceStores(int steps = 1) {
    outputs_.Advance(steps), old_states_.Advance(steps);
    sums_.Advance(steps), totals_.Advance(steps);
  }

 private:
  const Arguments& arguments_;
  const Place& at_;
  float biases_[kUnits][IntMax(Cell::kSums, 1)] = {};
  const Constants constants_{arguments_, at_};

  Flags flags_{arguments_, at_};
  Scalars<Cell::kScalars> scalars_{arguments_.scalars, at_};
  Sequences<kInputs> inputs_{arguments_, at_};
  Sequences<kOutputs> outputs_{arguments_, at_};
  Sequences<kOldStates> old_states_{arguments_, at_};
  Sequences<kSums> sums_{arguments_, at_};
  Scalars<Cell::kTotals> totals_{arguments_.totals, at_};
};

static_assert(role::Rows<Rows>);

}  // namespace forward
