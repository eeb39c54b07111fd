// The backward pass. Each step, a block finds the gradients of its own units' gates and multiplies
// them by its weights, transposed. That gives its share of every unit's dh, which it sends to the
// block that owns the unit.
#pragma once

#include <algorithm>

#include "fused/cells.cuh"
#include "fused/exchange.cuh"
#include "fused/product.cuh"
#include "fused/tiling.cuh"

namespace jax_cudnn::fused {

template <typename T, typename Cell, typename Tiling>
class BackwardPass {
  static constexpr int kUnits = Tiling::kThreadUnits, kGroups = Tiling::kGroups;
  static constexpr int kGates = Cell::kGates, kValues = kUnits * kGates;
  static constexpr bool kHasC = Cell::kNeeds == Needs::kC;
  // Warps share out tiles of 16 units. If those are too few, they also split the chunks.
  static constexpr int kTiles = Tiling::kHidden / 16, kBlockTiles = Tiling::kBlockUnits / 16;
  static constexpr int kWarpTiles = std::max(kTiles / kWarps, 1);
  static constexpr int kSplits = std::clamp(kWarps / kTiles, 1, kValues);
  static constexpr int kWarpChunks = kValues / kSplits, kShares = Tiling::kBlocks * kSplits;

 public:
  struct Shared {
    // A tile of shares is float32 [8 pairs of units][8 sequences][2 units].
    uint4 shares[2][kGroups][kShares][kBlockTiles][32];
    Chunk gates[2][kGroups][kValues];
    float4 magnitudes[kGroups][8][kWarps / 4];
    uint64_t barriers[2];
  };

  __device__ BackwardPass(const Arguments& arguments, Shared& shared)
      : arguments_(arguments), shared_(shared), at_(arguments, true), exchange_(shared.barriers) {}

  __device__ void Run() {
    LoadWeights();
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      LoadStates<kHasC>(arguments_, at_.Offset(at_.state_rows[group]), gradient_[group]);
    }
    Inputs next = LoadInputs(0);
    for (int step = 0; step < arguments_.steps; ++step) {
      const Inputs inputs = next;
      next = LoadInputs(step + 1 < arguments_.steps ? at_.stride : 0);
      float gates[kGroups][kUnits][kGates];
#pragma unroll
      for (int group = 0; group < kGroups; ++group) Step(group, inputs, gates[group]);
      Stage(step, inputs, gates);
      SendShares(step);
      // This fills the time that the exchange takes.
#pragma unroll
      for (int group = 0; group < kGroups; ++group) Save(group, gates[group]);
      if (step + at_.kPrefetchSteps < arguments_.steps) Prefetch();
      at_.Advance();
      exchange_.Wait(step);
      AddShares(step);
    }
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      if (!at_.is_real[group]) continue;
      const int64_t offset = at_.Offset(at_.state_rows[group]);
      StoreStates<kHasC>(arguments_, offset, gradient_[group]);
      Store<kValues>(arguments_.bias + offset * kGates, [&](int i) { return dbias_[group][i]; });
    }
  }

 private:
  struct Inputs {
    Pack<T, kValues> activations[kGroups];
    Pack<T, kUnits> previous[kGroups], dy[kGroups];
    Pack<uint8_t, 1> flags[kGroups];
  };

  __device__ unsigned Split() const { return at_.warp / kTiles; }
  __device__ bool Multiplies() const { return kTiles * kSplits >= kWarps || Split() < kSplits; }
  // Each block starts with another peer's tiles, which spreads the traffic.
  __device__ unsigned Tile(int n) const {
    return (at_.warp * kWarpTiles + n + at_.block * kBlockTiles) % kTiles;
  }

  __device__ void LoadWeights() {
    if constexpr (kIsScaled<T>) weight_scale_ = arguments_.weight_scale[at_.network];
    if (!Multiplies()) return;
    constexpr int kRowVectors = Tiling::kHidden * kGates / 8;
#pragma unroll
    for (int n = 0; n < kWarpTiles; ++n) {
      const int64_t row = int64_t{at_.network} * Tiling::kHidden + 16 * Tile(n) + at_.lane / 4 * 2;
      const uint4* upper = static_cast<const uint4*>(arguments_.weights) + row * kRowVectors +
                           4 * (at_.block * kValues + Split() * kWarpChunks) + at_.lane % 4;
#pragma unroll
      for (int k = 0; k < kWarpChunks; ++k)
        weights_[n][k] = {upper[4 * k], upper[4 * k + kRowVectors]};
    }
  }

  __device__ const T* Activations(int64_t row) const {
    return static_cast<const T*>(arguments_.activations) + at_.Offset(row) * kGates;
  }
  __device__ const T* Previous(int64_t row) const {
    return static_cast<const T*>(kHasC ? arguments_.previous_c : arguments_.previous_h) +
           at_.Offset(row);
  }
  __device__ const T* Dy(int64_t row) const {
    return static_cast<const T*>(arguments_.y) + at_.Offset(row);
  }

  __device__ Inputs LoadInputs(int64_t rows_ahead) const {
    Inputs inputs = {};
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      const int64_t row = at_.rows[group] + rows_ahead;
      inputs.activations[group] = Pack<T, kValues>::Load(Activations(row));
      if (Cell::kNeeds != Needs::kNothing)
        inputs.previous[group] = Pack<T, kUnits>::Load(Previous(row));
      inputs.dy[group] = Pack<T, kUnits>::Load(Dy(row));
      inputs.flags[group] = Pack<uint8_t, 1>::Load(arguments_.flags + row);
    }
    return inputs;
  }

  __device__ void Prefetch() const {
#pragma unroll
    for (int64_t row : at_.rows) {
      row += at_.kPrefetchSteps * at_.stride;
      PrefetchToL2(Activations(row));
      if (Cell::kNeeds != Needs::kNothing) PrefetchToL2(Previous(row));
      PrefetchToL2(Dy(row));
    }
  }

  // Everything is selected, never multiplied by a mask, so that no NaN crosses a skip or a reset.
  __device__ void Step(int group, const Inputs& inputs, float (&gates)[kUnits][kGates]) {
    const uint32_t flags = inputs.flags[group].words[0];
#pragma unroll
    for (int u = 0; u < kUnits; ++u) {
#pragma unroll
      for (int gate = 0; gate < kGates; ++gate)
        gates[u][gate] = inputs.activations[group][u * kGates + gate];
      State& gradient = gradient_[group][u];
      State stepped = {gradient.h + inputs.dy[group][u], gradient.c};
      Cell::Backward(gates[u], inputs.previous[group][u], stepped, arguments_.cell);
#pragma unroll
      for (float& gate : gates[u]) gate = Select(flags & kSkip, 0, gate);
      gradient = Select(flags & kSkip, gradient, Select(flags & kReset, State{0, 0}, stepped));
    }
  }

  // Puts the gates' gradients where every warp can multiply them.
  __device__ void Stage(int step, const Inputs& inputs,
                        const float (&gates)[kGroups][kUnits][kGates]) {
    if constexpr (kIsScaled<T>) Rescale(gates);
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      const bool is_reset = inputs.flags[group].words[0] & kReset;
      Store<kValues>(Chunk::At<Operand<T>>(shared_.gates[step & 1][group], at_.sequence,
                                           at_.block_unit * kGates),
                     [&](int i) {
                       return Select(is_reset, 0,
                                     gates[group][i / kGates][i % kGates] * scales_[group].factor);
                     });
    }
    __syncthreads();
  }

  // Gradients shrink and grow without bound, so each sequence gets a new scale at every step.
  __device__ void Rescale(const float (&gates)[kGroups][kUnits][kGates]) {
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      float magnitude = 0;
#pragma unroll
      for (int i = 0; i < kValues; ++i)
        magnitude = fmaxf(magnitude, fabsf(gates[group][i / kGates][i % kGates]));
      magnitude = MaxOverSequence(magnitude);
      float* by_warp = &shared_.magnitudes[group][at_.sequence][0].x;
      if (at_.lane / 4 % 4 == 0) by_warp[at_.warp] = magnitude;
    }
    __syncthreads();
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
      const auto& [a, b] = shared_.magnitudes[group][at_.sequence];
      scales_[group] = Scale::For(fmaxf(MaxMagnitude(a), MaxMagnitude(b)));
    }
  }

  __device__ void SendShares(int step) {
    if (Multiplies()) {
#pragma unroll
      for (int group = 0; group < kGroups; ++group) {
        float even = 1, odd = 1;  // the inverse scales of the lane's two sequences
        if constexpr (kIsScaled<T>) {
          even = __shfl_sync(~0u, scales_[group].inverse, at_.lane % 16);
          odd = __shfl_sync(~0u, scales_[group].inverse, at_.lane % 16 + 16);
        }
        float sums[kWarpTiles][4];
        Multiply<Operand<T>>(weights_, shared_.gates[step & 1][group] + Split() * kWarpChunks,
                             sums);
        auto& shares = shared_.shares[step & 1][group][at_.block * kSplits + Split()];
#pragma unroll
        for (int n = 0; n < kWarpTiles; ++n) {
          const auto share = [&](int i) {
            return __float_as_uint(sums[n][i] * weight_scale_ * (i % 2 ? odd : even));
          };
          exchange_.Send(step, Tile(n) / kBlockTiles, &shares[Tile(n) % kBlockTiles][at_.lane],
                         {share(0), share(2), share(1), share(3)});
        }
      }
    }
    exchange_.Expect(step);
  }

  // Always in one order, so that results repeat bit for bit.
  __device__ void AddShares(int step) {
    constexpr int kWidth = kUnits == 1 ? 1 : 2;
    struct alignas(4 * kWidth) Values {
      float units[kWidth];
    };
#pragma unroll
    for (int group = 0; group < kGroups; ++group) {
#pragma unroll
      for (int u = 0; u < kUnits; u += kWidth) {
        const unsigned unit = at_.block_unit + u,
                       index = unit / 2 * 16 + at_.sequence * 2 + unit % 2;
        Values sums[2];
#pragma unroll
        for (int n = 0; n < kShares; ++n) {
          const auto* shares = reinterpret_cast<const Values*>(shared_.shares[step & 1][group][n]);
          const Values share = shares[index / kWidth];
#pragma unroll
          for (int i = 0; i < kWidth; ++i)
            sums[n % 2].units[i] = n < 2 ? share.units[i] : sums[n % 2].units[i] + share.units[i];
        }
#pragma unroll
        for (int i = 0; i < kWidth; ++i) {
          gradient_[group][u + i].h +=
              kShares == 1 ? sums[0].units[i] : sums[0].units[i] + sums[1].units[i];
        }
      }
    }
  }

  __device__ void Save(int group, const float (&gates)[kUnits][kGates]) {
    const auto value = [&](int i) { return gates[i / kGates][i % kGates]; };
#pragma unroll
    for (int i = 0; i < kValues; ++i) dbias_[group][i] += value(i);
    if (!at_.is_real[group]) return;
    Store<kValues>(static_cast<T*>(arguments_.from_input) + at_.Offset(at_.rows[group]) * kGates,
                   value);
  }

  const Arguments& arguments_;
  Shared& shared_;
  Place<Tiling> at_;
  Exchange<Tiling::kBlocks, sizeof(Shared::shares[0])> exchange_;
  WeightTile weights_[kWarpTiles][kWarpChunks];
  float weight_scale_ = 1;
  State gradient_[kGroups][kUnits];
  float dbias_[kGroups][kValues] = {};
  Scale scales_[kGroups];
};

}  // namespace jax_cudnn::fused
