// The cells: what one unit does with its gates, forward and backward.
//
// A cell has `kSums` sums. The input's product for gate n adds to sum n, and the state's to sum
// `SumFromState(n)`. `Forward` steps the state. The sums are kept, and not their activations: one
// near 1 would lose its derivative in 16 bits.
//
// `Backward` is built from what was kept, while the gradient is still on its way. It then takes
// the new state's gradient, and leaves the sums' and the old state's, less the part that passes
// through the recurrent weights.
#pragma once

#include "fused/arguments.h"
#include "fused/pack.cuh"

namespace jax_cudnn::fused {

struct State {
  float h, c;
};

__device__ inline float Tanh(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

__device__ inline float Sigmoid(float x) { return 0.5f * Tanh(0.5f * x) + 0.5f; }

// `condition ? a : b`, but never a branch, which would keep a thread's units from overlapping.
__device__ inline float Select(bool condition, float a, float b) {
  asm("{ .reg .pred p; setp.ne.b32 p, %2, 0; selp.f32 %0, %0, %1, p; }"
      : "+f"(a)
      : "f"(b), "r"(int{condition}));
  return a;
}

__device__ inline State Select(bool condition, State a, State b) {
  return {Select(condition, a.h, b.h), Select(condition, a.c, b.c)};
}

template <bool kClips>
__device__ float Clip(float c, const CellOptions& options) {
  if (!kClips) return c;
  float raised;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(raised) : "f"(c), "f"(options.clip_low));
  raised = Select(options.clip_nan, fmaxf(c, options.clip_low), raised);
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(raised) : "f"(options.clip_high));
  return raised;
}

// Which part of the previous state `Backward` is given.
enum class Needs { kNothing, kH, kC };

// Clipping costs a tenth of the instructions, so it has kernels of its own.
template <bool kClips_>
struct Lstm {
  static constexpr bool kClips = kClips_;
  static constexpr int kGates = 4, kSums = 4;
  static constexpr Needs kNeeds = Needs::kC;
  __device__ static constexpr int SumFromState(int gate) { return gate; }

  struct Gates {
    float i, f, g, o;

    __device__ static Gates Of(const float (&sums)[4]) {
      return {Sigmoid(sums[0]), Sigmoid(sums[1]), Tanh(sums[2]), Sigmoid(sums[3])};
    }
  };

  __device__ static void Forward(const float (&sums)[4], State& state, const CellOptions& options) {
    const auto [i, f, g, o] = Gates::Of(sums);
    state.c = Clip<kClips>(fmaf(f, state.c, i * g), options);
    state.h = o * Tanh(state.c);
  }

  struct Backward {
    float c_by_i, c_by_f, c_by_g, c_by_previous, h_by_o, h_by_c;
    bool is_clipped;

    __device__ static Backward At(const float (&sums)[4], float previous_c,
                                  const CellOptions& options) {
      const auto [i, f, g, o] = Gates::Of(sums);
      const float c = fmaf(f, previous_c, i * g), clipped = Clip<kClips>(c, options),
                  squashed = Tanh(clipped);
      return {.c_by_i = Early(g * i * (1 - i)),
              .c_by_f = Early(previous_c * f * (1 - f)),
              .c_by_g = Early(i * (1 - g * g)),
              .c_by_previous = Early(f),
              .h_by_o = Early(squashed * o * (1 - o)),
              .h_by_c = Early(o * (1 - squashed * squashed)),
              .is_clipped = bool(kClips & (clipped != c) & !isnan(clipped))};
    }

    __device__ void operator()(State& gradient, float (&sums)[4]) const {
      const float dc = kClips && is_clipped ? 0 : gradient.c + gradient.h * h_by_c;
      sums[0] = dc * c_by_i, sums[1] = dc * c_by_f, sums[2] = dc * c_by_g,
      sums[3] = gradient.h * h_by_o;
      gradient = {0, dc * c_by_previous};
    }
  };
};

// The reset gate scales only the state's share of `n`, so that share has a sum of its own.
struct Gru {
  static constexpr bool kClips = false;
  static constexpr int kGates = 3, kSums = 4;
  static constexpr Needs kNeeds = Needs::kH;
  __device__ static constexpr int SumFromState(int gate) { return gate == 2 ? 3 : gate; }

  struct Gates {
    float r, z, n;

    __device__ static Gates Of(const float (&sums)[4]) {
      const float r = Sigmoid(sums[0]);
      return {r, Sigmoid(sums[1]), Tanh(fmaf(r, sums[3], sums[2]))};
    }
  };

  __device__ static void Forward(const float (&sums)[4], State& state, const CellOptions&) {
    const auto [r, z, n] = Gates::Of(sums);
    state.h = n + z * (state.h - n);
  }

  struct Backward {
    float h_by_sum[4], h_by_previous;

    __device__ static Backward At(const float (&sums)[4], float previous_h, const CellOptions&) {
      const auto [r, z, n] = Gates::Of(sums);
      const float by_n = (1 - z) * (1 - n * n);
      return {{Early(by_n * sums[3] * r * (1 - r)), Early((previous_h - n) * z * (1 - z)),
               Early(by_n), Early(by_n * r)},
              Early(z)};
    }

    __device__ void operator()(State& gradient, float (&sums)[4]) const {
#pragma unroll
      for (int n = 0; n < 4; ++n) sums[n] = gradient.h * h_by_sum[n];
      gradient.h *= h_by_previous;
    }
  };
};

// Its derivative follows from y, so it keeps no sums.
struct Plain {
  static constexpr bool kClips = false;
  static constexpr int kGates = 1, kSums = 1;
  static constexpr Needs kNeeds = Needs::kNothing;
  __device__ static constexpr int SumFromState(int gate) { return gate; }

  __device__ static void Forward(const float (&sums)[1], State& state, const CellOptions& options) {
    state.h = Select(options.relu, Select(sums[0] < 0, 0, sums[0]), Tanh(sums[0]));
  }

  struct Backward {
    float slope;
    bool is_off;  // not a slope of 0, which would pass on a NaN

    __device__ static Backward At(const float (&y)[1], float, const CellOptions& options) {
      const float h = y[0];
      return {Early(Select(options.relu, 1, 1 - h * h)), options.relu && !(h > 0)};
    }

    __device__ void operator()(State& gradient, float (&sums)[1]) const {
      sums[0] = Select(is_off, 0, gradient.h * slope);
      gradient.h = 0;
    }
  };
};

}  // namespace jax_cudnn::fused
