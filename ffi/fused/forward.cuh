// The forward pass. Each step, a block multiplies its units' weights by the whole of h, steps its
// units, and sends their new h to every block.
#pragma once

#include "fused/channel.cuh"
#include "fused/product.cuh"
#include "fused/sequence.cuh"
#include "fused/states.cuh"

namespace jax_cudnn::fused {

template <typename T, typename Cell, typename Tiling>
class ForwardPass {
  static constexpr int kUnits = Tiling::kThreadUnits, kGroups = Tiling::kGroups;
  static constexpr int kGates = Cell::kGates, kSums = Cell::kSums;
  using Product = fused::Product<T, Tiling, kGates, false>;
  using Chunk = fused::Chunk<Tiling::kGroupSize>;
  using Slab = fused::Slab<Tiling::kGroupSize>;
  using HChannel = Channel<Chunk, Product::kChunks, kGroups, Tiling::kBlocks, kCellThreads>;
  using SumChannel =
      Channel<Slab, Product::kParts * Product::kSlabs, kGroups, 1, Product::kBusyThreads>;

 public:
  struct Shared {
    HChannel h;
    SumChannel sums;

    __device__ void Open() { h.Open(), sums.Open(); }
  };

  __device__ static void RunProducts(const Arguments& arguments, Shared& shared) {
    if (Product::IsIdle()) return;
    const Product product(arguments);
    typename HChannel::Port h(shared.h, Product::OperandOffset());
    typename SumChannel::Port sums(
        shared.sums, Product::SumOffset(Product::Part() * Product::kSlabs + Product::SlabIndex(0)));
    for (int step = 0; step < arguments.steps; ++step) {
#pragma unroll
      for (int group = 0; group < kGroups; ++group) {
        h.Wait(group, step);
        product.Multiply(
            h, group, [](int) { return 1.f; },
            [&](int slab, int n, Pack<float, 4> value) {
              sums.Send(group, value, slab, 0, n * sizeof(Slab::lanes[0]));
            });
        sums.Finish(group);
      }
      h.Leave(step), sums.Leave(step);
    }
  }

  __device__ ForwardPass(const Arguments& arguments, Shared& shared)
      : arguments_(arguments), shared_(shared) {}

  __device__ void RunCells() {
    LoadBiases();
    Inputs inputs[kGroups] = {};
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      if (at_.IsReal(group)) Load(group, inputs[group]);
      if constexpr (kIsScaled<T>) scales_[group] = ScaleOfH(group);
      Publish(group);
    }
    for (int step = 0; step < arguments_.steps; ++step) {
      AdvanceAll(from_input_, flags_);
      h_.Leave(step);
#pragma unroll
      for (int group = 0; group < kGroups; ++group) {
        // Only `Step` and `Publish` hold up the product warps.
        Record record = Prepare(group, inputs[group]);
        if (at_.IsReal(group) && step + 1 < arguments_.steps) Load(group, inputs[group]);
        if (at_.IsReal(group) && step + 1 + kPrefetchSteps < arguments_.steps)
          from_input_.Prefetch(group), flags_.Prefetch(group);
        Step(group, step, record);
        if (step + 1 < arguments_.steps) Publish(group);
        if (at_.IsReal(group)) Save(group, record);
      }
      sums_.Leave(step);
      AdvanceAll(y_, previous_h_, previous_c_, kept_sums_);
    }
    states_.WriteOut(arguments_, at_);
  }

 private:
  struct Inputs {
    Pack<T, kUnits> from_input[kGates];
    Pack<uint8_t, 1> flags = {kSkip};
  };

  struct Record {
    float sums[kUnits][kSums];
    State previous[kUnits];
    bool is_skipped, is_reset;
  };

  __device__ void LoadBiases() {
    if (!at_.IsReal(0)) return;
#pragma unroll
    for (int plane = 0; plane < 2 * kGates; ++plane) {
      const int64_t row = Tiling::Network(arguments_) * 2 * kGates + plane;
      const float* bias = arguments_.biases + row * arguments_.hidden + at_.unit;
      const int sum = plane < kGates ? plane : Cell::SumFromState(plane - kGates);
#pragma unroll
      for (int u = 0; u < kUnits; ++u) biases_[u][sum] += bias[u];
    }
  }

  // No h ever exceeds both 1 and the initial h.
  __device__ Scale ScaleOfH(int group) const {
    const float* h = at_.InStates(arguments_.h_in, arguments_.hidden, group) - at_.unit;
    float bound = 1;
#pragma unroll
    for (int block = 0; block < Tiling::kBlocks; ++block) {
      const int unit = block * Tiling::kBlockUnits + at_.block_unit;
      if (!at_.HasSequence(group) || unit >= arguments_.hidden) continue;
      bound = MaxFiniteMagnitude(bound, *reinterpret_cast<const Pack<float, kUnits>*>(h + unit));
    }
    return Scale::For(at_.MaxOverSequence(bound));
  }

  __device__ void Load(int group, Inputs& inputs) const {
#pragma unroll
    for (int gate = 0; gate < kGates; ++gate)
      inputs.from_input[gate] = from_input_.Load(group, gate);
    inputs.flags = flags_.Load(group);
  }

  __device__ Record Prepare(int group, const Inputs& inputs) {
    const uint32_t flags = inputs.flags.words[0];
    Record record = {.is_skipped = bool(flags & kSkip), .is_reset = bool(flags & kReset)};
#pragma unroll
    for (int u = 0; u < kUnits; ++u) {
      record.previous[u] = Select(record.is_reset, State{0, Clip<Cell::kClips>(0, arguments_.cell)},
                                  states_[group][u]);
#pragma unroll
      for (int n = 0; n < kSums; ++n) {
        record.sums[u][n] =
            n < kGates ? Early(inputs.from_input[n][u] + biases_[u][n]) : biases_[u][n];
      }
    }
    return record;
  }

  __device__ void Step(int group, int step, Record& record) {
    sums_.Wait(group, step);
#pragma unroll
    for (int gate = 0; gate < kGates; ++gate) {
      float from_state[kUnits];
      AddUp<Product::kParts>(from_state, [&](int part) {
        return sums_.template Read<float, kUnits>(
            group, (part * kGates + gate) * Tiling::kBlockUnits / 32);
      });
#pragma unroll
      for (int u = 0; u < kUnits; ++u) {
        float& sum = record.sums[u][Cell::SumFromState(gate)];
        sum = Select(record.is_reset, sum, sum + from_state[u] * scales_[group].inverse);
      }
    }
#pragma unroll
    for (int u = 0; u < kUnits; ++u) {
      State stepped = record.previous[u];
      Cell::Forward(record.sums[u], stepped, arguments_.cell);
      states_[group][u] = Select(record.is_skipped, record.previous[u], stepped);
    }
    // Only a GRU lets the initial h last, and only until a reset. Any other h is at most 1.
    const bool is_bounded = Cell::kNeeds == Needs::kH ? record.is_reset : !record.is_skipped;
    if (kIsScaled<T> && is_bounded) scales_[group] = Scale::For(1);
  }

  // The least that can be sent is 4 bytes, so threads with one unit pair up and share out the
  // peers.
  static constexpr int kPairing = Tiling::kBlocks > 1 && kUnits == 1 ? 2 : 1;

  __device__ void Publish(int group) {
    const auto own = [&](int u) { return states_[group][u].h * scales_[group].factor; };
    const auto h = Pack<Operand<T>, kPairing * kUnits>::Of(
        [&](int u) { return kPairing == 1 ? own(u) : __shfl_sync(~0u, own(0), u, kPairing); });
#pragma unroll
    for (int n = 0; n < Tiling::kBlocks; n += kPairing) {
      // Each block starts with another peer, which spreads the traffic.
      h_.Send(group, h, 0, (Tiling::Block() + 1 + n + threadIdx.x % kPairing) % Tiling::kBlocks);
    }
    h_.Finish(group);
  }

  __device__ void Save(int group, const Record& record) {
    constexpr bool kKeepsC = Cell::kNeeds == Needs::kC, kKeepsSums = kSums > 1;
    y_.Store(group, 0, [&](int u) { return record.is_skipped ? 0 : states_[group][u].h; });
    if (!arguments_.previous_h) return;
    if (record.is_skipped) {
      previous_h_.StoreZeros(group);
      if (kKeepsC) previous_c_.StoreZeros(group);
      if (kKeepsSums) kept_sums_.StoreZeros(group);
      return;
    }
    previous_h_.Store(group, 0, [&](int u) { return record.previous[u].h; });
    if (kKeepsC) previous_c_.Store(group, 0, [&](int u) { return record.previous[u].c; });
#pragma unroll
    for (int n = 0; n < kSums * kKeepsSums; ++n)
      kept_sums_.Store(group, n, [&](int u) { return record.sums[u][n]; });
  }

  const Arguments& arguments_;
  Shared& shared_;
  const Place<Tiling> at_{arguments_, /*backward=*/false};
  States<Cell, Tiling> states_{arguments_, at_};
  float biases_[kUnits][kSums] = {};
  Scale scales_[kGroups];

  typename HChannel::Port h_{shared_.h,
                             Chunk::Offset(at_.sequence, at_.unit / kPairing * kPairing)};
  typename SumChannel::Port sums_{shared_.sums, Slab::Offset(at_.sequence, at_.block_unit)};

  Flags<Tiling> flags_{arguments_, at_};
  Sequence<T, Tiling, kGates> from_input_{arguments_.from_input, arguments_, at_};
  Sequence<T, Tiling, kSums> kept_sums_{arguments_.sums, arguments_, at_};
  Sequence<T, Tiling> y_{arguments_.y, arguments_, at_};
  Sequence<T, Tiling> previous_h_{arguments_.previous_h, arguments_, at_};
  Sequence<T, Tiling> previous_c_{arguments_.previous_c, arguments_, at_};
};

}  // namespace jax_cudnn::fused
