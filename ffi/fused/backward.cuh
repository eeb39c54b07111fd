// The backward pass. Each step, a block finds the gradients of its own units' gates and multiplies
// them by its weights, transposed. That gives its share of every unit's dh, which it sends to the
// block that owns the unit.
#pragma once

#include "fused/channel.cuh"
#include "fused/product.cuh"
#include "fused/sequence.cuh"
#include "fused/states.cuh"

namespace jax_cudnn::fused {

template <typename T, typename Cell, typename Tiling>
class BackwardPass {
  static constexpr int kUnits = Tiling::kThreadUnits, kGroups = Tiling::kGroups;
  static constexpr int kGates = Cell::kGates, kSums = Cell::kSums;
  using Product = fused::Product<T, Tiling, kGates, true>;
  using Chunk = fused::Chunk<Tiling::kGroupSize>;
  using Slab = fused::Slab<Tiling::kGroupSize>;
  static constexpr int kBlockSlabs = Tiling::kBlockUnits / 32;
  static constexpr int kShares = Tiling::kBlocks * Product::kParts;
  // One more chunk holds each sequence's scale.
  using GateChannel = Channel<Chunk, Product::kChunks + 1, kGroups, 1, kCellThreads>;
  using ShareChannel =
      Channel<Slab, kShares * kBlockSlabs, kGroups, Tiling::kBlocks, Product::kBusyThreads>;

 public:
  struct Shared {
    ShareChannel shares;
    GateChannel gates;

    __device__ void Open() { shares.Open(), gates.Open(); }
  };

  __device__ static void RunProducts(const Arguments& arguments, Shared& shared) {
    if (Product::IsIdle()) return;
    const Product product(arguments);
    const unsigned share = Tiling::Block() * Product::kParts + Product::Part();
    typename GateChannel::Port gates(shared.gates, Product::OperandOffset());
    typename GateChannel::Port scales(shared.gates, ScaleOffset(Product::Sequence()));
    typename ShareChannel::Port shares(
        shared.shares,
        Product::SumOffset(share * kBlockSlabs + Product::SlabIndex(0) % kBlockSlabs));
    for (int step = 0; step < arguments.steps; ++step) {
#pragma unroll
      for (int group = 0; group < kGroups; ++group) {
        gates.Wait(group, step);
        product.Multiply(
            gates, group,
            [&](int n) {
              return kIsScaled<T> ? scales.template Read<float, Product::kLaneSequences>(group)[n]
                                  : 1;
            },
            [&](int slab, int n, Pack<float, 4> value) {
              shares.Send(group, value, slab % kBlockSlabs, Product::SlabIndex(slab) / kBlockSlabs,
                          n * sizeof(Slab::lanes[0]));
            });
        shares.Finish(group);
      }
      gates.Leave(step), scales.Leave(step), shares.Leave(step);
    }
  }

  __device__ BackwardPass(const Arguments& arguments, Shared& shared)
      : arguments_(arguments), shared_(shared) {}

  __device__ void RunCells() {
    Inputs inputs[kGroups] = {};
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      if (at_.IsReal(group)) Load(group, inputs[group]);
    }
    for (int step = 0; step < arguments_.steps; ++step) {
      AdvanceAll(sums_, previous_, dy_, flags_);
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
      if (step > 0) shares_.Leave(step - 1);
      gates_.Leave(step), scales_.Leave(step);
      AdvanceAll(dfrom_input_, dfrom_state_);
    }
#pragma unroll
    for (int group = 0; group < kGroups; ++group) AddShares(group, arguments_.steps - 1);
    gradients_.WriteOut(arguments_, at_);
    WriteOutBiases();
  }

 private:
  struct Inputs {
    Pack<T, kUnits> sums[kSums], previous, dy;
    Pack<uint8_t, 1> flags = {kSkip};
  };

  struct Record {
    typename Cell::Backward cells[kUnits];
    float dy[kUnits], dsums[kUnits][kSums];
    bool is_skipped, is_reset;
  };

  __device__ static unsigned ScaleOffset(unsigned sequence) {
    return Product::kChunks * sizeof(Chunk) + sequence * sizeof(float);
  }

  __device__ void Load(int group, Inputs& inputs) const {
#pragma unroll
    for (int n = 0; n < kSums; ++n) inputs.sums[n] = sums_.Load(group, n);
    if (Cell::kNeeds != Needs::kNothing) inputs.previous = previous_.Load(group);
    inputs.dy = dy_.Load(group);
    inputs.flags = flags_.Load(group);
  }

  __device__ void Prefetch(int group) const {
    sums_.Prefetch(group), dy_.Prefetch(group), flags_.Prefetch(group);
    if (Cell::kNeeds != Needs::kNothing) previous_.Prefetch(group);
  }

  __device__ Record Prepare(const Inputs& inputs) const {
    const uint32_t flags = inputs.flags.words[0];
    Record record = {.is_skipped = bool(flags & kSkip), .is_reset = bool(flags & kReset)};
#pragma unroll
    for (int u = 0; u < kUnits; ++u) {
      float sums[kSums];
#pragma unroll
      for (int n = 0; n < kSums; ++n) sums[n] = inputs.sums[n][u];
      record.cells[u] = Cell::Backward::At(sums, inputs.previous[u], arguments_.cell);
      record.dy[u] = Early(inputs.dy[u]);
    }
    return record;
  }

  __device__ void AddShares(int group, int step) {
    float shares[kUnits];
    shares_.Wait(group, step);
    AddUp<kShares>(shares, [&](int n) {
      return shares_.template Read<float, kUnits>(group, n * kBlockSlabs);
    });
#pragma unroll
    for (int u = 0; u < kUnits; ++u) {
      float& dh = gradients_[group][u].h;
      dh = Select(is_cut_off_[group], dh, dh + shares[u]);
    }
  }

  // Everything is selected, never multiplied by a mask, so that no NaN crosses a skip or a reset.
  __device__ void Step(int group, Record& record) {
#pragma unroll
    for (int u = 0; u < kUnits; ++u) {
      State& gradient = gradients_[group][u];
      State stepped = {gradient.h + record.dy[u], gradient.c};
      record.cells[u](stepped, record.dsums[u]);
      gradient = Select(record.is_skipped, gradient, Select(record.is_reset, State{0, 0}, stepped));
    }
    is_cut_off_[group] = record.is_skipped | record.is_reset;
  }

  // Hands the gates' gradients to the product warps.
  __device__ void Publish(int group, const Record& record) {
    const auto value = [&](int gate, int u) { return record.dsums[u][Cell::SumFromState(gate)]; };
    Scale scale;
    if constexpr (kIsScaled<T>) {
      // Gradients shrink and grow without bound, so each sequence gets a new scale at every step.
      float magnitude = 0;
#pragma unroll
      for (int u = 0; u < kUnits; ++u) {
        float of_unit = fabsf(value(0, u));
#pragma unroll
        for (int gate = 1; gate < kGates; ++gate) of_unit = fmaxf(of_unit, fabsf(value(gate, u)));
        magnitude = u ? fmaxf(magnitude, of_unit) : of_unit;
      }
      scale = Scale::For(at_.MaxOverSequence(magnitude));
      if (at_.block_unit == 0) scales_.Send(group, Pack<float, 1>{__float_as_uint(scale.inverse)});
    }
#pragma unroll
    for (int gate = 0; gate < kGates; ++gate) {
      const auto scaled = [&](int u) { return value(gate, u) * scale.factor; };
      gates_.Send(group, Pack<Operand<T>, kUnits>::Of(scaled), gate * kBlockSlabs);
    }
    gates_.Finish(group);
  }

  __device__ void Save(int group, const Record& record) {
    if (record.is_skipped) {
      dfrom_input_.StoreZeros(group);
      if constexpr (kSums > kGates) dfrom_state_.StoreZeros(group);
      return;
    }
#pragma unroll
    for (int i = 0; i < kUnits * kSums; ++i)
      dbiases_[i / kSums][i % kSums] += record.dsums[i / kSums][i % kSums];
#pragma unroll
    for (int gate = 0; gate < kGates; ++gate) {
      dfrom_input_.Store(group, gate, [&](int u) { return record.dsums[u][gate]; });
      if constexpr (kSums > kGates) {
        dfrom_state_.Store(group, gate,
                           [&](int u) { return record.dsums[u][Cell::SumFromState(gate)]; });
      }
    }
  }

  // The first group's row gets the sum over all groups, and the others get 0.
  __device__ void WriteOutBiases() const {
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      if (!at_.IsReal(group)) continue;
#pragma unroll
      for (int plane = 0; plane < 2 * kGates; ++plane) {
        const int sum = plane < kGates ? plane : Cell::SumFromState(plane - kGates);
        Store<kUnits>(at_.InStates(arguments_.biases, arguments_.hidden, group, 2 * kGates, plane),
                      [&](int u) { return group == 0 ? dbiases_[u][sum] : 0; });
      }
    }
  }

  const Arguments& arguments_;
  Shared& shared_;
  const Place<Tiling> at_{arguments_, /*backward=*/true};
  States<Cell, Tiling> gradients_{arguments_, at_};
  bool is_cut_off_[kGroups] = {};  // whether the last step's shares are to be dropped
  float dbiases_[kUnits][kSums] = {};

  typename ShareChannel::Port shares_{shared_.shares, Slab::Offset(at_.sequence, at_.block_unit)};
  typename GateChannel::Port gates_{shared_.gates, Chunk::Offset(at_.sequence, at_.block_unit)};
  typename GateChannel::Port scales_{shared_.gates, ScaleOffset(at_.sequence)};

  Flags<Tiling> flags_{arguments_, at_};
  Sequence<T, Tiling, kSums> sums_{arguments_.sums, arguments_, at_};
  Sequence<T, Tiling> previous_{
      Cell::kNeeds == Needs::kC ? arguments_.previous_c : arguments_.previous_h, arguments_, at_};
  Sequence<T, Tiling> dy_{arguments_.y, arguments_, at_};
  Sequence<T, Tiling, kGates> dfrom_input_{arguments_.from_input, arguments_, at_};
  Sequence<T, Tiling, kGates> dfrom_state_{arguments_.from_state, arguments_, at_};
};

}  // namespace jax_cudnn::fused
