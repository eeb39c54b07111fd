// float16 has TF32's precision in half the registers. It serves float32 once scaled into its range.
#pragma once

#include "fused/pack.cuh"

namespace jax_cudnn::fused {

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

// Leaves out NaN and infinity, which no scale can hold and which must not cost the rest their
// digits.
template <int N>
__device__ float MaxFiniteMagnitude(float so_far, const Pack<float, N>& values) {
#pragma unroll
  for (int i = 0; i < N; ++i) so_far = fmaxf(so_far, isinf(values[i]) ? 0 : fabsf(values[i]));
  return so_far;
}

// Non-negative floats are ordered as their bits are.
__device__ inline float MaxOverWarp(float magnitude) {
  return __uint_as_float(__reduce_max_sync(~0u, __float_as_uint(magnitude)));
}

}  // namespace jax_cudnn::fused
