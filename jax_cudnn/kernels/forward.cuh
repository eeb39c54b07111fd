// The cell warps' forward pass. Each step, they hand each product its operand and add its results
// to their sums, and then step their units. The first operand is h, the cell's first state.
#pragma once

#include "states.cuh"

template <typename Links>
class Cells {
 public:
  Cells(const Arguments& arguments, const Place& at, Links& links)
      : arguments_(arguments), at_(at), links_(links) {}

  void Run() {
    LoadBiases();
    Inputs inputs[kGroups] = {};
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      if (at_.IsReal(group)) Load(group, inputs[group]);
      PublishH(group, 0);
    }
    for (int step = 0; step < arguments_.steps; ++step) {
      from_input_.Advance(), flags_.Advance();
      Record records[kGroups];
      ForEach<0, kProducts>([&]<int k> {
#pragma unroll
        for (int group = 0; group < kGroups; ++group) {
          // Only what lies from `Collect` to a `Publish` holds up the product warps.
          Record& record = records[group];
          if constexpr (k == 0) record = Prepare(group, step, inputs[group]);
          Collect<k>(group, step, record);
          if constexpr (k + 1 < kProducts) {
            PublishOperand<k + 1>(group, step, record);
          } else {
            Step(group, record);
            if (step + 1 < arguments_.steps) PublishH(group, step + 1);
            if (at_.IsReal(group)) Save(group, record);
          }
        }
      });
      y_.Advance(), old_states_.Advance(), kept_sums_.Advance();
    }
    states_.WriteOut(arguments_, at_);
  }

 private:
  struct Inputs {
    Pack<Input, kUnits> from_input[Cell::kInputGates];
    Flags::Loaded flags;
  };

  struct Record {
    Cell::Sums sums[kUnits];
    Cell::State old[kUnits];
    Flags::Step flags;
  };

  void LoadBiases() {
    if (!at_.IsReal(0)) return;
    const float* biases = arguments_.biases + Network(arguments_) * Cell::kSums * kHidden;
#pragma unroll
    for (int i = 0; i < Cell::kSums * kUnits; ++i)
      biases_[i % kUnits][i / kUnits] = biases[i / kUnits * kHidden + at_.unit + i % kUnits];
  }

  void Load(int group, Inputs& inputs) const {
#pragma unroll
    for (int gate = 0; gate < Cell::kInputGates; ++gate)
      inputs.from_input[gate] = from_input_.Load(group, gate);
    inputs.flags = flags_.Load(group);
  }

  // Takes this step's inputs, and asks for the next one's.
  Record Prepare(int group, int step, Inputs& inputs) const {
    Record record = {.flags = flags_.Decode(inputs.flags)};
#pragma unroll
    for (int u = 0; u < kUnits; ++u) {
#pragma unroll
      for (int n = 0; n < Cell::kStates; ++n)
        record.old[u][n] = record.flags.IfReset(Cell::AfterReset(n), states_[group][u][n]);
#pragma unroll
      for (int n = 0; n < Cell::kSums; ++n) {
        record.sums[u][n] = n < Cell::kInputGates
                                ? ComputeNow(inputs.from_input[n][u] + biases_[u][n])
                                : biases_[u][n];
      }
    }
    if (at_.IsReal(group) && step + 1 < arguments_.steps) Load(group, inputs);
    if (at_.IsReal(group) && step + 1 + kPrefetchSteps < arguments_.steps)
      from_input_.Prefetch(group), flags_.Prefetch(group);
    return record;
  }

  void PublishH(int group, int step) {
    links_.template Get<0>().Publish(group, step, [&](int, int u) { return states_[group][u][0]; });
  }

  template <int k>
  void PublishOperand(int group, int step, const Record& record) {
    links_.template Get<k>().Publish(group, step, [&](int, int u) {
      return record.flags.IfSkipped(0, Cell::Operand(k, record.sums[u], record.old[u]));
    });
  }

  template <int k>
  void Collect(int group, int step, Record& record) {
    links_.template Get<k>().Collect(group, step, [&](int gate, int u, float result) {
      float& sum = record.sums[u][Cell::SumOfGate(k, gate)];
      // h went out before its reset was known.
      sum = k == 0 ? record.flags.IfReset(sum, sum + result) : sum + result;
    });
  }

  void Step(int group, const Record& record) {
#pragma unroll
    for (int u = 0; u < kUnits; ++u) {
      Cell::State stepped;
      Cell::Step(record.sums[u], record.old[u], stepped);
#pragma unroll
      for (int n = 0; n < Cell::kStates; ++n)
        states_[group][u][n] = record.flags.IfSkipped(record.old[u][n], stepped[n]);
    }
  }

  void Save(int group, const Record& record) const {
    if (kLayer.has_skips && record.flags.is_skipped) return SaveZeros(group);
    y_.Store(group, [&](int, int u) { return states_[group][u][0]; });
    if (!kLayer.is_training) return;
#pragma unroll
    for (int n = 0; n < Cell::kStates; ++n)
      old_states_[n].Store(group, [&](int, int u) { return record.old[u][n]; });
    kept_sums_.Store(group, [&](int n, int u) { return record.sums[u][n]; });
  }

  void SaveZeros(int group) const {
    y_.StoreZeros(group);
    if (!kLayer.is_training) return;
#pragma unroll
    for (int n = 0; n < Cell::kStates; ++n) old_states_[n].StoreZeros(group);
    kept_sums_.StoreZeros(group);
  }

  const Arguments& arguments_;
  const Place& at_;
  Links& links_;
  States states_{arguments_, at_};
  Cell::Sums biases_[kUnits] = {};

  Flags flags_{arguments_, at_};
  Sequence<Cell::kInputGates, Input> from_input_{arguments_.from_input, at_};
  Sequence<Cell::kSums> kept_sums_{arguments_.sums, at_};
  Sequence<> y_{arguments_.y, at_};
  OldStates old_states_{arguments_, at_};
};
