// The backward pass. Each step, a block finds the gradients of its own units' sums and multiplies
// them by its weights, transposed. That gives its share of every unit's dh, which it sends to the
// block that owns the unit.
#pragma once

#include "exchange.cuh"
#include "product.cuh"
#include "states.cuh"

using Weights = Product</*kTransposed=*/true>;
constexpr int kShares = kBlocks * Weights::kParts;
using GateChannel = Channel<WithinBlock, OperandTile, Weights::kColumns + 1, kCellThreads>;
using ShareChannel = Channel<WithinLayer, SumTile, kShares * kBlockTiles, Weights::kBusyThreads>;

struct Channels {
  ShareChannel shares;
  GateChannel gates;
};

class BackwardPass {
 public:
  static void Run(const Arguments& arguments, Channels& channels) {
    channels.shares.Open(), channels.gates.Open();
    WithinLayer::Synchronize();
    if (threadIdx.x < kCellThreads) return BackwardPass(arguments, channels).RunCells();
    if (!Weights::IsIdle()) RunProducts(arguments, channels);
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
    Flags::Step flags;

    float OfRecurrentGate(int gate, int u) const {
      return dsums[u][Cell::SumOfRecurrentGate(gate)];
    }
  };

  static void RunProducts(const Arguments& arguments, Channels& channels) {
    const Weights weights(arguments);
    const unsigned share = BlockInCluster() * Weights::kParts + Weights::Part();
    GateChannel::Port gates(channels.gates, Weights::OperandOffset());
    GateChannel::Port scales(channels.gates,
                             OperandTile::ScaleOffset(Weights::kColumns, Weights::FirstSequence()));
    ShareChannel::Port shares(
        channels.shares, Weights::SumOffset(share * kBlockTiles + Weights::Row(0) % kBlockTiles));
    for (int step = 0; step < arguments.steps; ++step) {
#pragma unroll
      for (int group = 0; group < kGroups; ++group) {
        gates.Wait(group, step);
        weights.Multiply(
            gates, group,
            [&](int, int n) {
              return kIsScaled ? scales.Read<float, kLaneSequences>(group)[n] : 1;
            },
            [&](int row, int n, Pack<float, 4> value) {
              shares.Send(group, value, row % kBlockTiles, Weights::Row(row) / kBlockTiles,
                          n * sizeof(SumTile::lanes[0]));
            });
        shares.Finish(group, Weights::kWarpRows * kLaneSequences * sizeof(Pack<float, 4>));
      }
      gates.SwitchBuffersAfter(step), scales.SwitchBuffersAfter(step);
      shares.SwitchBuffersAfter(step);
    }
  }

  BackwardPass(const Arguments& arguments, Channels& channels)
      : arguments_(arguments), channels_(channels) {}

  void RunCells() {
    Inputs inputs[kGroups] = {};
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      if (at_.IsReal(group)) Load(group, inputs[group]);
    }
    for (int step = 0; step < arguments_.steps; ++step) {
      sums_.Advance(), old_states_.Advance(), dy_.Advance(), flags_.Advance();
#pragma unroll
      for (int group = 0; group < kGroups; ++group) {
        // Only what lies from `AddShares` to `Publish` holds up the product warps.
        Record record = Prepare(inputs[group]);
        if (at_.IsReal(group) && step + 1 < arguments_.steps) Load(group, inputs[group]);
        if (at_.IsReal(group) && step + 1 + kPrefetchSteps < arguments_.steps) Prefetch(group);
        if (step > 0) AddShares(group, step - 1);
        Step(group, record);
        Publish(group, record);
        if (at_.IsReal(group)) Save(group, record);
      }
      if (step > 0) shares_.SwitchBuffersAfter(step - 1);
      gates_.SwitchBuffersAfter(step), scales_.SwitchBuffersAfter(step);
      dfrom_input_.Advance(), dfrom_state_.Advance();
    }
#pragma unroll
    for (int group = 0; group < kGroups; ++group) AddShares(group, arguments_.steps - 1);
    gradients_.WriteOut(arguments_, at_);
    WriteOutBiases();
  }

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

  Record Prepare(const Inputs& inputs) const {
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
    return record;
  }

  void AddShares(int group, int step) {
    float shares[kUnits];
    shares_.Wait(group, step);
    AddUp<kShares>(shares,
                   [&](int n) { return shares_.Read<float, kUnits>(group, n * kBlockTiles); });
#pragma unroll
    for (int u = 0; u < kUnits; ++u) {
      float& dh = gradients_[group][u][0];
      dh = kCanCutOff ? Select(is_cut_off_[group], dh, dh + shares[u]) : dh + shares[u];
    }
  }

  void Step(int group, Record& record) {
    const Flags::Step& flags = record.flags;
#pragma unroll
    for (int u = 0; u < kUnits; ++u) {
      Cell::State &gradient = gradients_[group][u], dstate, dold;
#pragma unroll
      for (int n = 0; n < Cell::kStates; ++n)
        dstate[n] = n == 0 ? gradient[n] + record.dy[u] : gradient[n];
      Cell::Transpose(record.slopes[u], dstate, record.dsums[u], dold);
#pragma unroll
      for (int n = 0; n < Cell::kStates; ++n)
        gradient[n] = flags.IfSkipped(gradient[n], flags.IfReset(0, dold[n]));
    }
    is_cut_off_[group] = flags.is_skipped | flags.is_reset;
  }

  // Hands the gates' gradients to the product warps.
  void Publish(int group, const Record& record) const {
    Scale scale;
    if constexpr (kIsScaled) {
      // Gradients shrink and grow without bound, so each sequence gets a new scale at every step.
      float magnitude = 0;
#pragma unroll
      for (int u = 0; u < kUnits; ++u) {
        float of_unit = fabsf(record.OfRecurrentGate(0, u));
#pragma unroll
        for (int gate = 1; gate < Cell::kRecurrentGates; ++gate)
          of_unit = fmaxf(of_unit, fabsf(record.OfRecurrentGate(gate, u)));
        magnitude = u ? fmaxf(magnitude, of_unit) : of_unit;
      }
      scale = Scale::For(at_.MaxOverSequence(magnitude));
      if (at_.lane == 0) scales_.Send(group, Pack<float, 1>{__float_as_uint(scale.inverse)});
    }
#pragma unroll
    for (int gate = 0; gate < Cell::kRecurrentGates; ++gate) {
      const auto scaled = [&](int u) { return record.OfRecurrentGate(gate, u) * scale.factor; };
      gates_.Send(group, Pack<Operand, kUnits>::Of(scaled), gate * kBlockTiles);
    }
    gates_.Finish(group);
  }

  void Save(int group, const Record& record) {
    if (kLayer.has_skips && record.flags.is_skipped) {
      dfrom_input_.StoreZeros(group);
      if (Cell::kProductsDiffer) dfrom_state_.StoreZeros(group);
      return;
    }
#pragma unroll
    for (int i = 0; i < kUnits * Cell::kSums; ++i)
      dbiases_[group][i % kUnits][i / kUnits] += record.dsums[i % kUnits][i / kUnits];
    dfrom_input_.Store(group, [&](int gate, int u) { return record.dsums[u][gate]; });
    if (Cell::kProductsDiffer)
      dfrom_state_.Store(group, [&](int gate, int u) { return record.OfRecurrentGate(gate, u); });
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
  Channels& channels_;
  const Place at_{arguments_, /*is_backward=*/true};
  States gradients_{arguments_, at_};
  bool is_cut_off_[kGroups] = {};  // whether the last step's shares are to be dropped
  Cell::Sums dbiases_[kGroups][kUnits] = {};

  ShareChannel::Port shares_{channels_.shares, SumTile::Offset(at_.sequence, at_.block_unit)};
  GateChannel::Port gates_{channels_.gates, OperandTile::Offset(at_.sequence, at_.block_unit)};
  GateChannel::Port scales_{channels_.gates,
                            OperandTile::ScaleOffset(Weights::kColumns, at_.sequence)};

  Flags flags_{arguments_, at_};
  Sequence<Cell::kSums> sums_{arguments_.sums, at_};
  OldStates old_states_{arguments_, at_};
  Sequence<> dy_{arguments_.y, at_};
  Sequence<Cell::kInputGates> dfrom_input_{arguments_.from_input, at_};
  Sequence<Cell::kRecurrentGates> dfrom_state_{arguments_.from_state, at_};
};

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    Kernel(const __grid_constant__ Arguments arguments) {
  BackwardPass::Run(arguments, SharedChannels<Channels, /*kIsBackward=*/true>());
  WithinLayer::Synchronize();  // a block's shared memory must outlive every send
}
