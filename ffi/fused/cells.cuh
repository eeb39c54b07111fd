// The cells: what one unit does with its gates, forward and backward.
//
// `Forward` turns the gates' sums into the activations that `Backward` needs, and steps the state.
// `Backward` turns the activations into the sums' gradients. It takes the new state's gradient, and
// leaves the old state's, less the part that passes through the recurrent weights.
#pragma once

#include "fused/arguments.h"

namespace jax_cudnn::fused {

struct State {
  float h, c;
};

template <bool kHasC, int kUnits>
__device__ void LoadStates(const Arguments& arguments, int64_t offset, State (&states)[kUnits]) {
#pragma unroll
  for (int u = 0; u < kUnits; ++u) {
    states[u] = {arguments.h_in[offset + u], kHasC ? arguments.c_in[offset + u] : 0};
  }
}

template <bool kHasC, int kUnits>
__device__ void StoreStates(const Arguments& arguments, int64_t offset,
                            const State (&states)[kUnits]) {
#pragma unroll
  for (int u = 0; u < kUnits; ++u) {
    arguments.h_out[offset + u] = states[u].h;
    if (kHasC) arguments.c_out[offset + u] = states[u].c;
  }
}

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

__device__ inline float Clip(float c, const CellOptions& options) {
  float raised;
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(raised) : "f"(c), "f"(options.clip_low));
  raised = Select(options.clip_nan, fmaxf(c, options.clip_low), raised);
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(raised) : "f"(options.clip_high));
  return raised;
}

// Which part of the previous state `Backward` is given.
enum class Needs { kNothing, kH, kC };

struct Lstm {
  static constexpr int kGates = 4;
  static constexpr Needs kNeeds = Needs::kC;

  __device__ static void Forward(float (&gates)[4], State& state, const CellOptions& options) {
    auto& [i, f, g, o] = gates;
    i = Sigmoid(i), f = Sigmoid(f), g = Tanh(g), o = Sigmoid(o);
    state.c = Clip(fmaf(f, state.c, i * g), options);
    state.h = o * Tanh(state.c);
  }

  __device__ static void Backward(float (&gates)[4], float previous_c, State& gradient,
                                  const CellOptions& options) {
    const float i = gates[0], f = gates[1], g = gates[2], o = gates[3];
    const float c = fmaf(f, previous_c, i * g), clipped = Clip(c, options),
                squashed = Tanh(clipped);
    const bool is_clipped = (clipped != c) & !isnan(clipped);
    const float dc =
        Select(is_clipped, 0, gradient.c + gradient.h * (o * (1 - squashed * squashed)));
    gates[0] = dc * (g * i * (1 - i));
    gates[1] = dc * (previous_c * f * (1 - f));
    gates[2] = dc * (i * (1 - g * g));
    gates[3] = gradient.h * (squashed * o * (1 - o));
    gradient = {0, dc * f};
  }
};

// The reset gate scales only the state's share of `n`, so the input's and the state's shares each
// have a gate of their own, with zero weights on the other side.
struct Gru {
  static constexpr int kGates = 4;
  static constexpr Needs kNeeds = Needs::kH;

  __device__ static void Forward(float (&gates)[4], State& state, const CellOptions&) {
    auto& [r, z, n, from_state] = gates;
    r = Sigmoid(r), z = Sigmoid(z), n = Tanh(n + r * from_state);
    state.h = n + z * (state.h - n);
  }

  __device__ static void Backward(float (&gates)[4], float previous_h, State& gradient,
                                  const CellOptions&) {
    const float r = gates[0], z = gates[1], n = gates[2], from_state = gates[3];
    const float dn = gradient.h * ((1 - z) * (1 - n * n));
    gates[0] = dn * (from_state * r * (1 - r));
    gates[1] = gradient.h * ((previous_h - n) * z * (1 - z));
    gates[2] = dn;
    gates[3] = dn * r;
    gradient.h *= z;
  }
};

struct Plain {
  static constexpr int kGates = 1;
  static constexpr Needs kNeeds = Needs::kNothing;

  __device__ static void Forward(float (&gates)[1], State& state, const CellOptions& options) {
    state.h = gates[0] = Select(options.relu, Select(gates[0] < 0, 0, gates[0]), Tanh(gates[0]));
  }

  __device__ static void Backward(float (&gates)[1], float, State& gradient,
                                  const CellOptions& options) {
    const float h = gates[0];
    gates[0] = Select(options.relu, Select(h > 0, gradient.h, 0), gradient.h * (1 - h * h));
    gradient.h = 0;
  }
};

}  // namespace jax_cudnn::fused
