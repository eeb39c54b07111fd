// The recurrent product, on tensor cores, with the weights in registers.
#pragma once

#include "fused/pack.cuh"

namespace jax_cudnn::fused {

// float16 has TF32's precision in half the registers. It serves float32 once scaled into its range.
template <typename T>
constexpr bool kIsScaled = std::is_same_v<T, float>;
template <typename T>
using Operand = std::conditional_t<kIsScaled<T>, __half, T>;

// A power of two that brings a magnitude to [2^14, 2^15), and its inverse.
struct Scale {
  float factor = 1, inverse = 1;

  __device__ static Scale For(float magnitude) {
    const int exponent = max(__float_as_int(magnitude) >> 23, 15);
    return {__int_as_float((268 - exponent) << 23), __int_as_float((exponent - 14) << 23)};
  }
};

__device__ inline float MaxMagnitude(float4 v) {
  return fmaxf(fmaxf(fabsf(v.x), fabsf(v.y)), fmaxf(fabsf(v.z), fabsf(v.w)));
}

// 32 values for each of 8 sequences. A lane's 16 bytes are its share of two `mma` operands.
struct Chunk {
  uint4 lanes[32];

  // Where value `index` of `sequence` lies, in a run of chunks.
  template <typename T>
  __device__ static T* At(Chunk* chunks, unsigned sequence, unsigned index) {
    return reinterpret_cast<T*>(chunks + index / 32) + sequence * 32 + index % 32;
  }
};

// 16 rows of weights by 32 columns. A lane holds 8 neighbouring columns of two rows.
struct WeightTile {
  uint4 upper, lower;

  // Adds the products with the first and the second half of a chunk to two sums, which may be one.
  // Each sum is {upper row, lower row} x {sequence 2 * (lane % 4), the next sequence}.
  template <typename T>
  __device__ void Multiply(uint4 chunk, float (&first)[4], float (&second)[4]) const {
    Mma<T>(first, {upper.x, lower.x, upper.y, lower.y}, chunk.x, chunk.y);
    Mma<T>(second, {upper.z, lower.z, upper.w, lower.w}, chunk.z, chunk.w);
  }

 private:
  template <typename T>
  __device__ static void Mma(float (&sum)[4], uint4 a, uint32_t b0, uint32_t b1) {
#define JC_MMA(type)                                                         \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
      ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
      : "+f"(sum[0]), "+f"(sum[1]), "+f"(sum[2]), "+f"(sum[3])               \
      : "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "r"(b0), "r"(b1))
    if constexpr (std::is_same_v<T, __half>) {
      JC_MMA("f16");
    } else {
      JC_MMA("bf16");
    }
#undef JC_MMA
  }
};

// Multiplies a warp's weights by 8 sequences. `sums[tile]` is as in `WeightTile::Multiply`.
template <typename T, int kTiles, int kChunks>
__device__ void Multiply(const WeightTile (&weights)[kTiles][kChunks], const Chunk* chunks,
                         float (&sums)[kTiles][4]) {
  // An `mma` takes far longer than its issue, so at least four sums are kept in flight.
  constexpr int kChains = kTiles >= 4 ? 1 : kTiles == 2 || kChunks == 1 ? 2 : 4;
  float chains[kTiles][kChains][4] = {};
#pragma unroll
  for (int k = 0; k < kChunks; ++k) {
    const uint4 chunk = chunks[k].lanes[threadIdx.x % 32];
#pragma unroll
    for (int tile = 0; tile < kTiles; ++tile) {
      weights[tile][k].template Multiply<T>(chunk, chains[tile][2 * k % kChains],
                                            chains[tile][(2 * k + 1) % kChains]);
    }
  }
#pragma unroll
  for (int i = 0; i < 4 * kTiles; ++i) {
    const auto chain = [&](int n) { return chains[i / 4][n % kChains][i % 4]; };
    sums[i / 4][i % 4] = kChains == 1   ? chain(0)
                         : kChains == 2 ? chain(0) + chain(1)
                                        : (chain(0) + chain(1)) + (chain(2) + chain(3));
  }
}

}  // namespace jax_cudnn::fused
