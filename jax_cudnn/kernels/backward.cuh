// The cell warps' backward pass. Each step, they find the gradients of their own units' sums. From
// the last product to the first, they hand over its gates' gradients, and get back its operand's.
#pragma once

#include "states.cuh"

template <typename Links>
class Cells {
 public:
  Cells(const Arguments& arguments, const Place& at, Links& links)
      : arguments_(arguments), at_(at), links_(links) {}

  void Run() {
    Inputs inputs[kGroups] = {};
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      if (at_.IsReal(group)) Load(group, inputs[group]);
    }
    for (int step = 0; step < arguments_.steps; ++step) {
      sums_.Advance(), old_states_.Advance(), dy_.Advance(), flags_.Advance();
      Record records[kGroups];
      ForEach<0, kProducts>([&]<int n> {
        constexpr int k = kProducts - 1 - n;
#pragma unroll
        for (int group = 0; group < kGroups; ++group) {
          // Only what lies from a `Collect` to `Publish` holds up the product warps.
          Record& record = records[group];
          if constexpr (n == 0) {
            record = Prepare(group, step, inputs[group]);
            if (step > 0) CollectDh(group, step - 1);
            Transpose(group, record);
          } else {
            CollectOperand<k + 1>(group, step, record);
          }
          links_.template Get<k>().Publish(
              group, step, [&](int gate, int u) { return record.OfGate(k, gate, u); });
          if constexpr (k == 0) {
            StepBack(group, record);
            if (at_.IsReal(group)) Save(group, record);
          }
        }
      });
      dfrom_input_.Advance();
      ForEach<0, kProducts>([&]<int k> { dfrom_products_.template Get<k>().Advance(); });
    }
#pragma unroll
    for (int group = 0; group < kGroups; ++group) CollectDh(group, arguments_.steps - 1);
    gradients_.WriteOut(arguments_, at_);
    WriteOutBiases();
  }

 private:
  struct Inputs {
    Pack<Element, kUnits> sums[Cell::kSums], old[Cell::kStates], dy;
    Flags::Loaded flags;
  };

  struct Record {
    Cell::Slopes slopes[kUnits];
    float dy[kUnits];
    Cell::Sums dsums[kUnits];
    Cell::State dold[kUnits];
    Flags::Step flags;

    float OfGate(int k, int gate, int u) const { return dsums[u][Cell::SumOfGate(k, gate)]; }
  };

  template <int k>
  struct ProductGradients : Sequence<kLayer.products[k].gates> {
    ProductGradients(const Arguments& arguments, const Place& at)
        : Sequence<kLayer.products[k].gates>(arguments.from_product[k], at) {}
  };

  void Load(int group, Inputs& inputs) const {
#pragma unroll
    for (int n = 0; n < Cell::kSums; ++n) inputs.sums[n] = sums_.Load(group, n);
#pragma unroll
    for (int n = 0; n < Cell::kStates; ++n) {
      if (Cell::ReadsState(n)) inputs.old[n] = old_states_[n].Load(group);
    }
    inputs.dy = dy_.Load(group);
    inputs.flags = flags_.Load(group);
  }

  void Prefetch(int group) const {
    sums_.Prefetch(group), dy_.Prefetch(group), flags_.Prefetch(group);
#pragma unroll
    for (int n = 0; n < Cell::kStates; ++n) {
      if (Cell::ReadsState(n)) old_states_[n].Prefetch(group);
    }
  }

  // Takes this step's inputs, and asks for the next one's.
  Record Prepare(int group, int step, Inputs& inputs) const {
    Record record = {.flags = flags_.Decode(inputs.flags)};
#pragma unroll
    for (int u = 0; u < kUnits; ++u) {
      Cell::Sums sums;
      Cell::State old;
#pragma unroll
      for (int n = 0; n < Cell::kSums; ++n) sums[n] = inputs.sums[n][u];
#pragma unroll
      for (int n = 0; n < Cell::kStates; ++n) old[n] = inputs.old[n][u];
      Cell::Linearize(sums, old, record.slopes[u]);
      record.dy[u] = ComputeNow(inputs.dy[u]);
    }
    if (at_.IsReal(group) && step + 1 < arguments_.steps) Load(group, inputs);
    if (at_.IsReal(group) && step + 1 + kPrefetchSteps < arguments_.steps) Prefetch(group);
    return record;
  }

  void CollectDh(int group, int step) {
    links_.template Get<0>().Collect(group, step, [&](int, int u, float result) {
      float& dh = gradients_[group][u][0];
      dh = kCanCutOff ? Select(is_cut_off_[group], dh, dh + result) : dh + result;
    });
  }

  void Transpose(int group, Record& record) const {
#pragma unroll
    for (int u = 0; u < kUnits; ++u) {
      Cell::State dstate;
#pragma unroll
      for (int n = 0; n < Cell::kStates; ++n)
        dstate[n] = n == 0 ? gradients_[group][u][n] + record.dy[u] : gradients_[group][u][n];
      Cell::Transpose(record.slopes[u], dstate, record.dsums[u], record.dold[u]);
    }
  }

  template <int k>
  void CollectOperand(int group, int step, Record& record) {
    links_.template Get<k>().Collect(group, step, [&](int, int u, float result) {
      Cell::TransposeOperand(k, record.slopes[u], result, record.dsums[u], record.dold[u]);
    });
  }

  void StepBack(int group, const Record& record) {
    const Flags::Step& flags = record.flags;
#pragma unroll
    for (int u = 0; u < kUnits; ++u) {
      Cell::State& gradient = gradients_[group][u];
#pragma unroll
      for (int n = 0; n < Cell::kStates; ++n)
        gradient[n] = flags.IfSkipped(gradient[n], flags.IfReset(0, record.dold[u][n]));
    }
    is_cut_off_[group] = flags.is_skipped | flags.is_reset;
  }

  void Save(int group, const Record& record) {
    if (kLayer.has_skips && record.flags.is_skipped) return SaveZeros(group);
#pragma unroll
    for (int i = 0; i < kUnits * Cell::kSums; ++i)
      dbiases_[group][i % kUnits][i / kUnits] += record.dsums[i % kUnits][i / kUnits];
    dfrom_input_.Store(group, [&](int gate, int u) { return record.dsums[u][gate]; });
    ForEach<0, kProducts>([&]<int k> {
      if (!Cell::HasOwnGradient(k)) return;
      dfrom_products_.template Get<k>().Store(
          group, [&](int gate, int u) { return record.OfGate(k, gate, u); });
    });
  }

  void SaveZeros(int group) {
    dfrom_input_.StoreZeros(group);
    ForEach<0, kProducts>([&]<int k> {
      if (Cell::HasOwnGradient(k)) dfrom_products_.template Get<k>().StoreZeros(group);
    });
  }

  // Each sequence has its own row, since `vmap` may have made it an example of its own.
  void WriteOutBiases() const {
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      if (!at_.IsReal(group)) continue;
#pragma unroll
      for (int n = 0; n < Cell::kSums; ++n) {
        Store<kUnits>(at_.InStates(arguments_.biases, group, Cell::kSums, n),
                      [&](int u) { return dbiases_[group][u][n]; });
      }
    }
  }

  static constexpr bool kCanCutOff = kLayer.has_skips || kLayer.has_resets || kHasIdleUnits;

  const Arguments& arguments_;
  const Place& at_;
  Links& links_;
  States gradients_{arguments_, at_};
  bool is_cut_off_[kGroups] = {};  // whether the last step's dh is to be dropped
  Cell::Sums dbiases_[kGroups][kUnits] = {};

  Flags flags_{arguments_, at_};
  Sequence<Cell::kSums> sums_{arguments_.sums, at_};
  OldStates old_states_{arguments_, at_};
  Sequence<> dy_{arguments_.y, at_};
  Sequence<Cell::kInputGates> dfrom_input_{arguments_.from_input, at_};
  Series<ProductGradients, kProducts> dfrom_products_{arguments_, at_};
};
