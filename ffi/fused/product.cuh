// The recurrent product, on tensor cores, with the weights in registers.
#pragma once

#include "fused/arguments.h"
#include "fused/scale.cuh"

namespace jax_cudnn::fused {

// 32 operands for each sequence of a group. A lane's 16 bytes are its share of two `mma`.
template <int kGroupSize>
struct Chunk {
  uint4 lanes[kGroupSize][4];

  // In bytes, where operand `index` of `sequence` lies in a run of chunks.
  __device__ static unsigned Offset(unsigned sequence, unsigned index) {
    return index / 32 * sizeof(Chunk) + 2 * (32 * sequence + index % 32);
  }
};

// 32 float32 sums for each sequence of a group. Each lane of an `mma` has 4 rows of one or two.
template <int kGroupSize>
struct Slab {
  static constexpr int kLaneSequences = kGroupSize / 4;
  uint4 lanes[kLaneSequences][32];

  // In bytes, where sum `row` of `sequence` lies in a run of slabs.
  __device__ static unsigned Offset(unsigned sequence, unsigned row) {
    const unsigned lane = row % 32 / 4 * 4 + sequence / kLaneSequences;
    const unsigned shuffled = lane ^ lane / 8;  // puts a sequence's rows in different banks
    return row / 32 * sizeof(Slab) + 16 * (sequence % kLaneSequences * 32 + shuffled) +
           4 * (row % 4);
  }
};

// Adds up `part(0)` to `part(kParts - 1)`. Always in one order, so that results repeat bit for bit.
template <int kParts, int N, typename Function>
__device__ void AddUp(float (&total)[N], Function part) {
  constexpr int kChains = kParts < 4 ? 1 : 2;
  float chains[kChains][N];
#pragma unroll
  for (int n = 0; n < kParts; ++n) {
    const Pack<float, N> values = part(n);
#pragma unroll
    for (int i = 0; i < N; ++i)
      chains[n % kChains][i] = n < kChains ? values[i] : chains[n % kChains][i] + values[i];
  }
#pragma unroll
  for (int i = 0; i < N; ++i)
    total[i] = kChains == 1 ? chains[0][i] : chains[0][i] + chains[kChains - 1][i];
}

// The weights of one block's units, spread over its product warps. Forward, the rows are those
// units' gates and the columns are all of h. Backward, it is the same matrix, transposed.
template <typename T, typename Tiling, int kGates, bool kTransposed>
class Product {
  static constexpr int kGroupSize = Tiling::kGroupSize, kUnitRuns = Tiling::kBlockUnits / 32;
  static constexpr int kGateRuns = kGates * kUnitRuns, kStateRuns = Tiling::kHidden / 32;

 public:
  static constexpr int kLaneSequences = Slab<kGroupSize>::kLaneSequences;
  static constexpr int kSlabs = kTransposed ? kStateRuns : kGateRuns;
  static constexpr int kChunks = kTransposed ? kGateRuns : kStateRuns;
  // Warps share out the slabs. With few slabs, or more chunks than a warp can hold, they also halve
  // the chunks, and each sum has two parts.
  static constexpr int kParts = kChunks % 2 == 0 && (kSlabs < 4 || kChunks > 8) ? 2 : 1;
  static constexpr int kWarpSlabs = (kSlabs * kParts - 1) / kProductWarps + 1,
                       kWarpChunks = kChunks / kParts;
  static constexpr int kBusyThreads = 32 * kSlabs / kWarpSlabs * kParts;  // any others stay idle
  static_assert(kSlabs % kWarpSlabs == 0 && kWarpSlabs * kWarpChunks <= 8);

  __device__ static bool IsIdle() { return threadIdx.x >= kCellThreads + kBusyThreads; }
  __device__ static unsigned Part() { return Warp() % kParts; }

  // Transposed, each block starts with another peer's slabs, which spreads the traffic.
  __device__ static unsigned SlabIndex(int n) {
    const unsigned slab = Warp() / kParts * kWarpSlabs + n;
    return kTransposed ? (slab + Tiling::Block() * kUnitRuns) % kSlabs : slab;
  }

  // Where this lane's first operands lie in a run of chunks. A group of 4 fills the 8 columns of an
  // `mma` by giving each sequence two.
  __device__ static unsigned OperandOffset() {
    return Chunk<kGroupSize>::Offset(Lane() / 4 * kGroupSize / 8,
                                     32 * Part() * kWarpChunks + Lane() % 4 * 8);
  }

  // The first of the sequences whose sums this lane ends with, and where they go in a run of slabs.
  __device__ static unsigned Sequence() { return Lane() % 4 * kLaneSequences; }
  __device__ static unsigned SumOffset(unsigned slab) {
    return Slab<kGroupSize>::Offset(Sequence(), 32 * slab + Lane() / 4 * 4);
  }

  __device__ explicit Product(const Arguments& arguments) {
    if constexpr (kIsScaled<T>) {
      float magnitude = 0;
#pragma unroll 2
      for (int i = 0; i < kWarpSlabs * kWarpChunks; ++i) {
        const Patch patch = LoadPatch(arguments, i / kWarpChunks, i % kWarpChunks);
#pragma unroll
        for (const auto& pack : patch.packs) magnitude = MaxFiniteMagnitude(magnitude, pack);
      }
      scale_ = Scale::For(MaxOverWarp(magnitude));
    }
#pragma unroll
    for (int i = 0; i < kWarpSlabs * kWarpChunks; ++i) {
      const Patch patch = LoadPatch(arguments, i / kWarpChunks, i % kWarpChunks);
#pragma unroll
      for (int row = 0; row < 4; ++row) {
        weights_[i / kWarpChunks][i % kWarpChunks][row] =
            Row::Of([&](int column) { return patch.At(row, column) * scale_.factor; });
      }
    }
  }

  // Multiplies by a group's operands. Then for each of the warp's slabs and the lane's sequences,
  // multiplies the sums by `scale(n)` and calls `deliver(slab, n, sums)`.
  template <typename Port, typename Scales, typename Deliver>
  __device__ void Multiply(const Port& operands, int group, Scales scale, Deliver deliver) const {
#pragma unroll
    for (int slab = 0; slab < kWarpSlabs; ++slab) {
      // An `mma` takes far longer than its issue, so four sums are kept in flight.
      float sums[2][2][4] = {};
#pragma unroll
      for (int k = 0; k < kWarpChunks; ++k) {
        const Row b = operands.template Read<Operand<T>, 8>(group, k);
        const Row(&rows)[4] = weights_[slab][k];
#pragma unroll
        for (int pair = 0; pair < 2; ++pair) {
          const uint32_t *upper = rows[2 * pair].words, *lower = rows[2 * pair + 1].words;
          Mma(sums[pair][0], {upper[0], lower[0], upper[1], lower[1]}, b.words[0], b.words[1]);
          Mma(sums[pair][1], {upper[2], lower[2], upper[3], lower[3]}, b.words[2], b.words[3]);
        }
      }
#pragma unroll
      for (int n = 0; n < kLaneSequences; ++n) {
        const float factor = scale_.inverse * scale(n);
        deliver(slab, n, Pack<float, 4>::Of([&](int row) {
                  const auto& halves = sums[row / 2];
                  return (halves[0][row % 2 * 2 + n] + halves[1][row % 2 * 2 + n]) * factor;
                }));
      }
    }
  }

 private:
  using Row = Pack<Operand<T>, 8>;

  // A lane's 4 rows by 8 columns of one slab and chunk.
  struct Patch {
    Pack<T, 4> packs[8];

    __device__ float At(int row, int column) const {
      return kTransposed ? packs[column][row] : packs[2 * row + column / 4][column % 4];
    }
  };

  __device__ static unsigned Lane() { return threadIdx.x % 32; }
  __device__ static unsigned Warp() { return (threadIdx.x - kCellThreads) / 32; }

  // Weights past the hidden size are 0.
  __device__ static Patch LoadPatch(const Arguments& arguments, int n, int k) {
    const int lane = Lane(), hidden = arguments.hidden;
    const int row = 32 * SlabIndex(n) + lane / 4 * 4,
              column = 32 * (Part() * kWarpChunks + k) + lane % 4 * 8;
    const int own = kTransposed ? column : row, gate = own / Tiling::kBlockUnits;
    const int first_to = Tiling::Block() * Tiling::kBlockUnits + own % Tiling::kBlockUnits;
    const int first_from = kTransposed ? row : column;
    const T* matrix = static_cast<const T*>(arguments.weights) +
                      (Tiling::Network(arguments) * kGates + gate) * hidden * hidden;
    Patch patch;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int to = first_to + (kTransposed ? i : i / 2),
                from = first_from + (kTransposed ? 0 : i % 2 * 4);
      const auto* pack = reinterpret_cast<const Pack<T, 4>*>(matrix + (to * hidden + from));
      patch.packs[i] = to < hidden && from < hidden ? *pack : Pack<T, 4>{};
    }
    return patch;
  }

  // `sum` is {upper row, lower row} x {column 2 * (lane % 4), the next column}.
  __device__ static void Mma(float (&sum)[4], uint4 a, uint32_t b0, uint32_t b1) {
#define JC_MMA(type)                                                         \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])               \
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1))
    if constexpr (std::is_same_v<Operand<T>, __half>) {
      JC_MMA("f16");
    } else {
      JC_MMA("bf16");
    }
#undef JC_MMA
  }

  Row weights_[kWarpSlabs][kWarpChunks][4];
  Scale scale_;
};

}  // namespace jax_cudnn::fused
