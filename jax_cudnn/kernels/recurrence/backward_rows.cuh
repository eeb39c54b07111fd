// What a cell thread reads and writes at each step of the backward pass.
#pragma once

#include "recurrence/roles.cuh"
#include "recurrence/states.cuh"

namespace backward {

class Rows {
 public:
  struct Inputs {
    Pack<Element, kUnits> sums[Cell::kSums], old[Cell::kStates], doutputs[Cell::kOutputs];
    Scalars<Cell::kTotals>::Loaded totals;
    Scalars<Cell::kScalars>::Loaded scalars;
    Flags::Loaded flags;
  };

  Rows(const Arguments& arguments, const Place& at) : arguments_(arguments), at_(at) {}

  void Load(int group, Inputs& inputs) const {
#pragma unroll
    for (int n = 0; n < Cell::kSums; ++n) inputs.sums[n] = sums_.Load(group, n);
#pragma unroll
    for (int n = 0; n < Cell::kStates; ++n) {
      if (Cell::ReadsState(n)) inputs.old[n] = old_states_[n].Load(group);
    }
#pragma unroll
    for (int n = 0; n < Cell::kOutputs; ++n) inputs.doutputs[n] = doutputs_[n].Load(group);
    totals_.Load(group, inputs.totals), scalars_.Load(group, inputs.scalars);
    inputs.flags = flags_.Load(group);
  }

  void Prefetch(int group) const {
    sums_.Prefetch(group), totals_.Prefetch(group), scalars_.Prefetch(group);
    flags_.Prefetch(group);
#pragma unroll
    for (int n = 0; n < Cell::kOutputs; ++n) doutputs_[n].Prefetch(group);
#pragma unroll
    for (int n = 0; n < Cell::kStates; ++n) {
      if (Cell::ReadsState(n)) old_states_[n].Prefetch(group);
    }
  }

  void AdvanceLoads(int steps = 1) {
    sums_.Advance(steps), old_states_.Advance(steps), doutputs_.Advance(steps);
    totals_.Advance(steps), scalars_.Advance(steps), flags_.Advance(steps);
  }

  Flags::Step FlagsOf(const Inputs& inputs) const { return flags_.Decode(inputs.flags); }

  // Does the part of a unit's step that needs no gradient from a later step.
  void Linearize(int group, int u, const Inputs& inputs, Cell::Slopes& slopes,
                 Cell::Stepped& dto) const {
    Cell::Point point = {};
#pragma unroll
    for (int n = 0; n < Cell::kSums; ++n) point.sums[n] = inputs.sums[n][u];
    Copy<Cell::kTotals>(inputs.totals, point.sums + Cell::kSums);
#pragma unroll
    for (int n = 0; n < Cell::kStates; ++n) point.old[n] = inputs.old[n][u];
    Copy<Cell::kScalars>(inputs.scalars, point.scalars);
    Copy<Cell::kConstants>(constants_[group][u], point.constants);
    Cell::Linearize(point, slopes);
    dto = {};
#pragma unroll
    for (int n = 0; n < Cell::kOutputs; ++n) dto.outputs[n] = ComputeNow(inputs.doutputs[n][u]);
  }

  void Save(int group, const Cell::Point (&dat)[kUnits]) {
#pragma unroll
    for (int u = 0; u < kUnits; ++u)
      dbiases_.Add(group, u, dat[u].sums), dconstants_.Add(group, u, dat[u].constants);
    dfrom_input_.Store(group, [&](int gate, int u) { return dat[u].sums[gate]; });
    dscalars_.Store(group, [&](int n, int u) { return dat[u].scalars[n]; });
    ForEach<0, Cell::kStages>([&]<int s> {
      if constexpr (constexpr Stage kStage = Cell::StageAt(s); kStage.kind == Stage::kProduct) {
        if (!Cell::HasOwnGradient(kStage.index)) return;
        dfrom_matmuls_.template Get<kStage.index>().Store(
            group, [&](int gate, int u) { return dat[u].sums[Cell::SumOf(s, gate)]; });
      }
    });
  }

  void SaveZeros(int group) {
    dfrom_input_.StoreZeros(group);
    ForEach<0, kMatmuls>([&]<int k> {
      if (Cell::HasOwnGradient(k)) dfrom_matmuls_.template Get<k>().StoreZeros(group);
    });
  }

  void AdvanceStores(int steps = 1) {
    dfrom_input_.Advance(steps), dscalars_.Advance(steps);
    ForEach<0, kMatmuls>([&]<int k> { dfrom_matmuls_.template Get<k>().Advance(steps); });
  }

  // The running sum of constant `n`'s gradient, for the thread's first unit.
  float& ConstantGradient(int n) { return dconstants_[0][0][n]; }

  void WriteOutSums() const {
    dbiases_.WriteOut(arguments_.biases, at_), dconstants_.WriteOut(arguments_.dconstants, at_);
  }

 private:
  template <int k>
  struct MatmulGradients : Sequence<kLayer.matmuls[k].gates> {
    MatmulGradients(const Arguments& arguments, const Place& at)
        : Sequence<kLayer.matmuls[k].gates>(arguments.from_matmul[k], at) {}
  };

  const Arguments& arguments_;
  const Place& at_;
  const Constants constants_{arguments_, at_};
  Accumulator<kOwnSums> dbiases_;
  Accumulator<Cell::kConstants> dconstants_;

  Flags flags_{arguments_, at_};
  Scalars<Cell::kScalars> scalars_{arguments_.scalars, at_};
  Scalars<Cell::kTotals> totals_{arguments_.residuals.totals, at_};
  Sequence<Cell::kSums> sums_{arguments_.residuals.sums, at_};
  Sequences<Cell::kStates> old_states_{arguments_.residuals.old_states, at_};
  Sequences<Cell::kOutputs> doutputs_{arguments_.outputs, at_};
  Sequence<Cell::kInputGates> dfrom_input_{arguments_.from_input, at_};
  Sequence<kLayer.finds_dscalars ? Cell::kScalars : 0> dscalars_{arguments_.dscalars, at_};
  Series<MatmulGradients, kMatmuls> dfrom_matmuls_{arguments_, at_};
};

static_assert(role::Rows<Rows>);

}  // namespace backward
