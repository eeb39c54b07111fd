// What an emitted cell calls, for a CPU.
#include <math.h>

#include "recurrence/stage.h"

float FromBits(unsigned bits) { return __builtin_bit_cast(float, bits); }
template <typename T>
T Select(bool condition, T a, T b) {
  return condition ? a : b;
}
template <typename T>
T ComputeNow(T value) {
  return value;
}
float Max(float a, float b) { return a > b || a != a ? a : b; }
float Min(float a, float b) { return a < b || a != a ? a : b; }
float Divide(float a, float b) { return a / b; }
float Sqrt(float x) { return sqrtf(x); }
float InverseSqrt(float x) { return 1 / sqrtf(x); }
template <bool>
float Exp(float x) {
  return expf(x);
}
template <bool>
float Sigmoid(float x) {
  return 1 / (1 + expf(-x));
}
template <bool>
float Tanh(float x) {
  return tanhf(x);
}

float WithDigits(int digits, float x) {
  int exponent;
  const float fraction = frexpf(x, &exponent);
  return ldexpf(rintf(ldexpf(fraction, digits)), exponent - digits);
}
float RoundToHalf(float x) { return WithDigits(11, x); }
float RoundToBFloat16(float x) { return WithDigits(8, x); }
