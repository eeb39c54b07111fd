// The functions that an emitted cell calls. Each has a small relative error over its whole range.
#pragma once

inline float FromBits(unsigned bits) { return __uint_as_float(bits); }

// `condition ? a : b`, but never a branch, which would keep a thread's units from overlapping.
inline float Select(bool condition, float a, float b) {
  asm("{ .reg .pred p; setp.ne.b32 p, %2, 0; selp.f32 %0, %0, %1, p; }"
      : "+f"(a)
      : "f"(b), "r"(int{condition}));
  return a;
}

inline bool Select(bool condition, bool a, bool b) { return (condition & a) | (!condition & b); }

// Makes the compiler compute a value here, while the warp would wait anyway, and not at its use.
inline float ComputeNow(float value) {
  asm volatile("" : "+f"(value));
  return value;
}

inline bool ComputeNow(bool value) { return value; }

// In these two a NaN wins, as in JAX.
inline float Max(float a, float b) {
  asm("max.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

inline float Min(float a, float b) {
  asm("min.NaN.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}

inline float Abs(float x) { return fabsf(x); }

inline float Log1p(float x) { return log1pf(x); }

inline float Exp(float x) {
  x *= 1.44269504f;
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// By way of `Tanh` it would be quicker, but a gate that is nearly shut would have no digits left.
inline float Sigmoid(float x) {
  const float odds = Exp(-x);
  float result = 1 + odds;
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(result));
  if constexpr (kIsSame<Element, float>) {
    // The reciprocal's last bit leans one way, which a long memory adds up. This form rounds
    // evenly.
    asm("{ .reg .pred p; setp.lt.f32 p, %1, 1.0; @p fma.rn.f32 %0, %2, %0, 1.0; }"
        : "+f"(result)
        : "f"(odds), "f"(-odds));
  }
  return result;
}

inline float Tanh(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}
