// The forward pass. Each step, a block multiplies its units' weights by the whole of h, steps its
// units, and sends their new h to every block. h is the cell's first state.
#pragma once

#include "exchange.cuh"
#include "product.cuh"
#include "states.cuh"

using Weights = Product</*kTransposed=*/false>;
using HChannel = Channel<WithinLayer, OperandTile, Weights::kColumns + 1, kCellThreads>;
using SumChannel =
    Channel<WithinBlock, SumTile, Weights::kParts * Weights::kRows, Weights::kBusyThreads>;

struct Channels {
  HChannel h;
  SumChannel sums;
};

// A float32 h goes to the product as float16. Finding a scale at each step would hold up the
// product, so one scale is tried first. It serves while each block's largest h is in this range.
constexpr float kFixedScale = kIsScaled ? 0x1p10f : 1, kLeastH = 0x1p-20f, kMostH = 60;

template <bool kScalesEachStep>
class ForwardPass {
 public:
  // Returns whether this thread met an h that the fixed scale doesn't serve.
  static bool Run(const Arguments& arguments, Channels& channels) {
    channels.h.Open(), channels.sums.Open();
    WithinLayer::Synchronize();
    if (threadIdx.x < kCellThreads) return ForwardPass(arguments, channels).RunCells();
    if (!Weights::IsIdle()) RunProducts(arguments, channels);
    return false;
  }

 private:
  struct Inputs {
    Pack<Element, kUnits> from_input[Cell::kInputGates];
    Flags::Loaded flags;
  };

  struct Record {
    Cell::Sums sums[kUnits];
    Cell::State old[kUnits];
    Flags::Step flags;
  };

  static void RunProducts(const Arguments& arguments, Channels& channels) {
    const Weights weights(arguments);
    HChannel::Port h(channels.h, Weights::OperandOffset());
    HChannel::Port scales(channels.h,
                          OperandTile::ScaleOffset(Weights::kColumns, Weights::FirstSequence()));
    SumChannel::Port sums(channels.sums,
                          Weights::SumOffset(Weights::Part() * Weights::kRows + Weights::Row(0)));
    for (int step = 0; step < arguments.steps; ++step) {
#pragma unroll
      for (int group = 0; group < kGroups; ++group) {
        h.Wait(group, step);
        weights.Multiply<kScalesEachStep ? 1 : Weights::kWarpColumns>(
            h, group,
            [&](int k, int n) {
              if (!kScalesEachStep) return 1 / kFixedScale;
              const int skip = Weights::Column(k) / kBlockTiles * OperandTile::kBlockScaleBytes;
              return scales.Read<float, kLaneSequences>(group, 0, skip)[n];
            },
            [&](int row, int n, Pack<float, 4> value) {
              sums.Send(group, value, row, 0, n * sizeof(SumTile::lanes[0]));
            });
        sums.Finish(group);
      }
      h.SwitchBuffersAfter(step), scales.SwitchBuffersAfter(step), sums.SwitchBuffersAfter(step);
    }
  }

  ForwardPass(const Arguments& arguments, Channels& channels)
      : arguments_(arguments), channels_(channels) {}

  bool RunCells() {
    LoadBiases();
    Inputs inputs[kGroups] = {};
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      if (at_.IsReal(group)) Load(group, inputs[group]);
      Publish(group);
    }
    for (int step = 0; step < arguments_.steps; ++step) {
      from_input_.Advance(), flags_.Advance();
      h_.SwitchBuffersAfter(step), scales_.SwitchBuffersAfter(step);
#pragma unroll
      for (int group = 0; group < kGroups; ++group) {
        // Only `Step` and `Publish` hold up the product warps.
        Record record = Prepare(group, inputs[group]);
        if (at_.IsReal(group) && step + 1 < arguments_.steps) Load(group, inputs[group]);
        if (at_.IsReal(group) && step + 1 + kPrefetchSteps < arguments_.steps)
          from_input_.Prefetch(group), flags_.Prefetch(group);
        if (kIsScaled && !kScalesEachStep) CheckRange(group);
        Step(group, step, record);
        if (step + 1 < arguments_.steps) Publish(group);
        if (at_.IsReal(group)) Save(group, record);
      }
      sums_.SwitchBuffersAfter(step);
      y_.Advance(), old_states_.Advance(), kept_sums_.Advance();
    }
    states_.WriteOut(arguments_, at_);
    return has_left_range_;
  }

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

  Record Prepare(int group, const Inputs& inputs) const {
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
    return record;
  }

  void CheckRange(int group) {
    float largest = 0;
#pragma unroll
    for (int u = 0; u < kUnits; ++u) largest = fmaxf(largest, fabsf(states_[group][u][0]));
    largest = at_.MaxOverSequence(largest);
    has_left_range_ |=
        at_.HasSequence(group) & (((largest > 0) & (largest < kLeastH)) | (largest > kMostH));
  }

  void Step(int group, int step, Record& record) {
    sums_.Wait(group, step);
#pragma unroll
    for (int gate = 0; gate < Cell::kRecurrentGates; ++gate) {
      float from_state[kUnits];
      AddUp<Weights::kParts>(from_state, [&](int part) {
        return sums_.Read<float, kUnits>(group, part * Weights::kRows + gate * kBlockTiles);
      });
#pragma unroll
      for (int u = 0; u < kUnits; ++u) {
        float& sum = record.sums[u][Cell::SumOfRecurrentGate(gate)];
        sum = record.flags.IfReset(sum, sum + from_state[u]);
      }
    }
#pragma unroll
    for (int u = 0; u < kUnits; ++u) {
      Cell::State stepped;
      Cell::Step(record.sums[u], record.old[u], stepped);
#pragma unroll
      for (int n = 0; n < Cell::kStates; ++n)
        states_[group][u][n] = record.flags.IfSkipped(record.old[u][n], stepped[n]);
    }
  }

  // The least that can be sent is 4 bytes, so threads with one unit pair up and share out the
  // peers.
  static constexpr int kPairing = kBlocks > 1 && kUnits == 1 ? 2 : 1;

  void Publish(int group) const {
    float factor = kFixedScale;
    int bytes_sent = kBlocks * kUnits * sizeof(Operand);
    if constexpr (kScalesEachStep) {
      float largest = 0;
#pragma unroll
      for (int u = 0; u < kUnits; ++u) largest = MaxFiniteMagnitude(largest, states_[group][u][0]);
      const Scale scale = Scale::For(at_.MaxOverSequence(largest));
      factor = scale.factor;
      if (at_.lane < kBlocks) {
        scales_.Send(group, Pack<float, 1>{__float_as_uint(scale.inverse)}, 0, at_.lane);
        bytes_sent += sizeof(float);
      }
    }
    const auto own = [&](int u) { return states_[group][u][0] * factor; };
    const auto h = Pack<Operand, kPairing * kUnits>::Of(
        [&](int u) { return kPairing == 1 ? own(u) : __shfl_sync(~0u, own(0), u, kPairing); });
#pragma unroll
    for (int first = 0; first < kBlocks; first += kPairing) {
      // Each block starts with another peer, which spreads the traffic.
      const unsigned n = first + threadIdx.x % kPairing;
      if (n < kBlocks) h_.Send(group, h, 0, (BlockInCluster() + 1 + n) % kBlocks);
    }
    h_.Finish(group, bytes_sent);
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
  Channels& channels_;
  const Place at_{arguments_, /*is_backward=*/false};
  States states_{arguments_, at_};
  Cell::Sums biases_[kUnits] = {};
  bool has_left_range_ = false;

  HChannel::Port h_{channels_.h, OperandTile::Offset(at_.sequence, at_.unit / kPairing * kPairing)};
  HChannel::Port scales_{channels_.h, OperandTile::ScaleOffset(Weights::kColumns, at_.sequence) +
                                          BlockInCluster() * OperandTile::kBlockScaleBytes};
  SumChannel::Port sums_{channels_.sums, SumTile::Offset(at_.sequence, at_.block_unit)};

  Flags flags_{arguments_, at_};
  Sequence<Cell::kInputGates> from_input_{arguments_.from_input, at_};
  Sequence<Cell::kSums> kept_sums_{arguments_.sums, at_};
  Sequence<> y_{arguments_.y, at_};
  OldStates old_states_{arguments_, at_};
};

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    Kernel(const __grid_constant__ Arguments arguments) {
  Channels& channels = SharedChannels<Channels, /*kIsBackward=*/false>();
  const bool has_left_range = ForwardPass<false>::Run(arguments, channels);
  if constexpr (kIsScaled) {
    if (!WithinLayer::Any(has_left_range)) return;
    channels.h.Close(), channels.sums.Close();
    ForwardPass<kIsScaled>::Run(arguments, channels);
  }
  WithinLayer::Synchronize();  // a block's shared memory must outlive every send
}
