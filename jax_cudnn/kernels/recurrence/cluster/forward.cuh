// A cluster's forward matmuls. Each block sends its units' operands to every block, and
// multiplies the whole operand by the weights of its own units.
#pragma once

#include "recurrence/cluster/feed.cuh"
#include "recurrence/cluster/stints.cuh"
#include "recurrence/cluster/totals.cuh"
#include "recurrence/cluster/weights.cuh"
#include "recurrence/forward.cuh"
#include "recurrence/warps.cuh"

namespace cluster::forward {

template <int k>
struct Channels {
  static constexpr int kSumTiles = Weights<k>::kParts * Weights<k>::kRows;
  static constexpr int kFeedTiles = ClusterLayout{kLayer, kTiling}.FeedRows(k);
  using Operands = Channel<WithinTeam, OperandTile, Weights<k>::kColumns + 1, kCellThreads>;
  using Sums = Channel<WithinBlock, SumTile, kSumTiles + kFeedTiles, Weights<k>::kBusyThreads>;
  Operands operands;
  Sums sums;
};

template <int k>
constexpr bool kHasFeed = Channels<k>::kFeedTiles > 0;

// A float32 operand is scaled and sent as float16. Finding a scale at each step would delay the
// matmul, so the kernel first tries a fixed one. That is valid while each block's largest operand
// is in this range.
constexpr float kFixedScale = kIsScaled ? 0x1p10f : 1, kMinOperand = 0x1p-20f, kMaxOperand = 60;

template <bool kScalesEachStep>
struct Matmuls {
  template <int k>
  class Link {
    using W = Weights<k>;

   public:
    Link(const Arguments& arguments, const Place& at, bool& has_left_range)
        : at_(at), has_left_range_(has_left_range), feed_(arguments, at) {}

    template <typename Function>
    void Publish(int group, int step, Function operand) {
      float values[kUnits], factor = kFixedScale;
#pragma unroll
      for (int u = 0; u < kUnits; ++u) values[u] = operand(0, u);
      int bytes_sent = kBlocks * kUnits * sizeof(Operand);
      if constexpr (kScalesEachStep) factor = PublishScale(group, values, bytes_sent);
      const auto own = [&](int u) { return values[u] * factor; };
      const auto pack = Pack<Operand, kPairing * kUnits>::Of(
          [&](int u) { return kPairing == 1 ? own(u) : __shfl_sync(~0u, own(0), u, kPairing); });
#pragma unroll
      for (int first = 0; first < kBlocks; first += kPairing) {
        // Each block starts with another peer, which spreads the traffic.
        const unsigned n = first + threadIdx.x % kPairing;
        if (n < kBlocks) operands_.Send(group, pack, 0, (BlockInTeam() + 1 + n) % kBlocks);
      }
      operands_.Finish(group, bytes_sent);
      if (kIsScaled && !kScalesEachStep) CheckRange(group, values);
      SwitchBuffersAfter(group, step, operands_, scales_);
      if constexpr (kHasFeed<k>) {
        if (group == kGroups - 1) feed_.AfterPublishing(step);
      }
    }

    template <typename Function>
    void Collect(int group, int step, Function take) {
      sums_.Wait(group, step);
#pragma unroll
      for (int gate = 0; gate < Channels<k>::kFeedTiles / kBlockTiles; ++gate) {
        const int tile = Channels<k>::kSumTiles + gate * kBlockTiles;
        const auto inputs = sums_.template Read<float, kUnits>(group, tile);
#pragma unroll
        for (int u = 0; u < kUnits; ++u) take(Cell::kInputGates + gate, u, inputs[u]);
      }
#pragma unroll
      for (int gate = 0; gate < kLayer.matmuls[k].gates; ++gate) {
        float results[kUnits];
        AddUp<W::kParts>(results, [&](int part) {
          return sums_.template Read<float, kUnits>(group, part * W::kRows + gate * kBlockTiles);
        });
#pragma unroll
        for (int u = 0; u < kUnits; ++u) take(gate, u, results[u]);
      }
      SwitchBuffersAfter(group, step, sums_);
    }

   private:
    // A send has at least 4 bytes, so threads with one unit pair up and split the peers between
    // them.
    static constexpr int kPairing = kBlocks > 1 && kUnits == 1 ? 2 : 1;

    float PublishScale(int group, const float (&values)[kUnits], int& bytes_sent) const {
      float largest = 0;
#pragma unroll
      for (const float value : values) largest = MaxFiniteMagnitude(largest, value);
      const Scale scale = Scale::For(at_.MaxOverSequence(largest));
      if (at_.lane < kBlocks) {
        scales_.Send(group, Pack<float, 1>{__float_as_uint(scale.inverse)}, 0, at_.lane);
        bytes_sent += sizeof(float);
      }
      return scale.factor;
    }

    void CheckRange(int group, const float (&values)[kUnits]) {
      float largest = 0;
#pragma unroll
      for (const float value : values) largest = fmaxf(largest, fabsf(value));
      largest = at_.MaxOverSequence(largest);
      has_left_range_ |= at_.HasSequence(group) &
                         (((largest > 0) & (largest < kMinOperand)) | (largest > kMaxOperand));
    }

    const Place& at_;
    bool& has_left_range_;
    Conditional<kHasFeed<k>, feed::Copier, feed::None> feed_;
    Channels<k>::Operands::Port operands_{
        SharedOf<Channels, k>().operands,
        OperandTile::Offset(at_.sequence, at_.unit / kPairing * kPairing)};
    Channels<k>::Operands::Port scales_{SharedOf<Channels, k>().operands,
                                        OperandTile::ScaleOffset(W::kColumns, at_.sequence) +
                                            BlockInTeam() * OperandTile::kBlockScaleBytes};
    Channels<k>::Sums::Port sums_{SharedOf<Channels, k>().sums,
                                  SumTile::Offset(at_.sequence, at_.block_unit)};
  };

  template <int k>
  class Multiplier {
    using W = Weights<k>;

   public:
    static bool IsIdle() { return W::IsIdle(); }

    explicit Multiplier(const Arguments& arguments) : weights_(arguments), feed_(arguments) {}

    bool IsStreamed() const { return weights_.IsStreamed(); }

    template <bool kStreams>
    void Multiply(int group, int step) {
      const auto send_from = [&](int first_tile) {
        return [&, first_tile](int row, int n, auto value) {
          sums_.Send(group, value, first_tile + row, 0, n * sizeof(SumTile::lanes[0]));
        };
      };
      if constexpr (kHasFeed<k>) {
        if (step == 0) operands_.Wait(group, step);  // No step before has brought its rows.
        feed_.Multiply(group, step, send_from(Channels<k>::kSumTiles));
      }
      operands_.Wait(group, step);
      weights_.template Multiply<kStreams, kScalesEachStep ? 1 : W::kWarpColumns>(
          operands_, group,
          [&](int column, int n) {
            if (!kScalesEachStep) return 1 / kFixedScale;
            const int skip = W::Column(column) / kBlockTiles * OperandTile::kBlockScaleBytes;
            return scales_.template Read<float, kLaneSequences>(group, 0, skip)[n];
          },
          send_from(0));
      sums_.Finish(group);
      SwitchBuffersAfter(group, step, operands_, scales_, sums_);
    }

   private:
    const W weights_;
    Conditional<kHasFeed<k>, feed::Weights<k>, feed::None> feed_;
    Channels<k>::Operands::Port operands_{SharedOf<Channels, k>().operands, W::OperandOffset()};
    Channels<k>::Operands::Port scales_{SharedOf<Channels, k>().operands,
                                        OperandTile::ScaleOffset(W::kColumns, W::FirstSequence())};
    Channels<k>::Sums::Port sums_{SharedOf<Channels, k>().sums, W::ForwardSumOffset()};
  };

  // The relay is in doubt once this thread meets an operand outside the fixed scale's range.
  static void Run(const Arguments& arguments, Relay& relay) {
    InitChannels<Channels>();
    RunWarps<::forward::Cells, Link, Multiplier, Totals>(arguments, relay, relay.is_in_doubt);
  }
};

}  // namespace cluster::forward

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    JC_KERNEL_NAME(const __grid_constant__ Arguments whole) {
  using cluster::kNoVote, cluster::forward::Channels, cluster::forward::Matmuls;
  cluster::ForEachStint<Channels>(whole, [](const Arguments& arguments) {
    Relay relay(arguments);
    Matmuls<false>::Run(arguments, relay);
    if constexpr (kIsScaled && kMatmuls > 0) {
      const int valid = cluster::LeastInTeam(relay.is_in_doubt ? relay.AnnouncedSteps() : kNoVote);
      if (valid != kNoVote) {
        relay.StartOver(valid);
        cluster::InvalidateChannels<Channels>();
        Matmuls<kIsScaled>::Run(arguments, relay);
      } else if (!kTiling.has_stints) {
        return relay.Finish();  // The vote has synchronised the team.
      }
    }
    cluster::WithinTeam::Synchronize();  // A block must not exit while peers still send to it.
    relay.Finish();
  });
}
