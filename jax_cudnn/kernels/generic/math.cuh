// What an emitted step calls beside a cell's functions: doubles, integers and random keys.
// Where C++ leaves a result undefined, these give XLA's.
#pragma once

#include "tiled/machine.cuh"

template <typename To, typename From>
constexpr To Cast(From x) {
  return To(x);
}

template <typename To, typename From>
To BitCast(From x) {
  To result;
  memcpy(&result, &x, sizeof(To));
  return result;
}

inline double DoubleFromBits(uint64_t bits) { return BitCast<double>(bits); }

template <typename T>
T Max(T a, T b) {
  return a > b || a != a ? a : b;
}

template <typename T>
T Min(T a, T b) {
  return a < b || a != a ? a : b;
}

template <typename T>
T Sign(T x) {
  return x > 0 ? T(1) : x < 0 ? T(-1) : x;
}

// The library's own take a branch, which keeps a step's other work from overlapping with them.
// These refine an estimate, which also has the right value where the refined one is NaN.
inline double Divide(double a, double b) {
  const double scale = fabs(b) < 0x1p-900 ? 0x1p200 : fabs(b) > 0x1p900 ? 0x1p-200 : 1;
  const double divisor = b * scale, dividend = a * scale, estimate = EstimateReciprocal(divisor);
  const double error = fma(-divisor, estimate, 1.0);
  const double reciprocal = fma(fma(error, error, error), estimate, estimate);
  const double first = dividend * reciprocal;
  const double quotient = fma(fma(-divisor, first, dividend), reciprocal, first);
  return fabs(quotient) > 0 ? quotient : first == first ? first : a * estimate;
}

inline double Sqrt(double x) {
  const bool is_tiny = x < 0x1p-900;
  const double square = is_tiny ? x * 0x1p200 : x, estimate = EstimateInverseSqrt(square);
  const double error = fma(-square * estimate, estimate, 1.0);
  const double inverse = fma(fma(error, 0.375, 0.5) * error, estimate, estimate);
  const double first = square * inverse, root = fma(fma(-first, first, square), inverse / 2, first);
  return root == root || x < 0 ? root * (is_tiny ? 0x1p-100 : 1) : x;
}

inline double InverseSqrt(double x) { return Divide(1.0, Sqrt(x)); }
inline double Logistic(double x) { return Divide(1.0, 1 + exp(-x)); }
inline float Logistic(float x) { return Sigmoid<true>(x); }

// Reflects a small argument, raises it by the recurrence, and sums the asymptotic series.
template <typename T>
T Digamma(T x) {
  constexpr double kPi = 3.14159265358979323846;
  if (x <= 0 && x == floor(x)) return FromBits(0x7fc00000u);
  double y = x < T(0.5) ? 1 - double(x) : x;
  double total = x < T(0.5) ? -kPi / tan(kPi * (x - rint(x))) : 0;
  for (int n = 0; n < 10; ++n, ++y) total -= 1 / y;
  const double r = 1 / (y * y);
  const double tail = 1. / 240 - r * (1. / 132 - r * (691. / 32760 - r / 12));
  return total + log(y) - 0.5 / y - r * (1. / 12 - r * (1. / 120 - r * (1. / 252 - r * tail)));
}

template <typename T>
constexpr bool kIsSigned = T(-1) < 0;
template <typename T>
constexpr unsigned kBits = 8 * sizeof(T);

// An integer's bits, in a type that wraps around.
template <typename T>
auto Bits(T x) {
  using Wide = Conditional<sizeof(T) == 8, uint64_t, uint32_t>;
  return Wide(x) & ~Wide{0} >> (kBits<Wide> - kBits<T>);
}

template <typename T>
T Divide(T a, T b) {
  return b == 0 ? T(-1) : kIsSigned<T> && b == T(-1) ? T(0 - Bits(a)) : T(a / b);
}

template <typename T>
T Remainder(T a, T b) {
  return b == 0 ? a : kIsSigned<T> && b == T(-1) ? T(0) : T(a % b);
}

template <typename T>
T ShiftLeft(T x, T count) {
  return Bits(count) < kBits<T> ? T(Bits(x) << count) : T(0);
}

template <typename T>
T ShiftRight(T x, T count) {
  return Bits(count) < kBits<T> ? T(Bits(x) >> count) : T(0);
}

template <typename T>
T ShiftRightWithSign(T x, T count) {
  return Bits(x) >> (kBits<T> - 1) ? T(~ShiftRight(T(~x), count)) : ShiftRight(x, count);
}

// NaN gives 0, and what is out of range the nearest integer.
template <typename T, typename Float>
T Saturate(Float x) {
  constexpr T kMost = T(~0ull >> (64 - kBits<T> + kIsSigned<T>)), kLeast = T(~kMost);
  return x != x ? T(0) : x >= Float(kMost) ? kMost : x <= Float(kLeast) ? kLeast : T(x);
}

// An index that is far out of range stays so, and can be added to without overflowing.
template <typename T>
int AsIndex(T x) {
  return x < 0 ? -1 : Bits(x) > 1u << 30 ? 1 << 30 : int(x);
}

// A term of `argmax` or `argmin`. NaN wins, and of equals the first.
template <typename T, bool kIsMax>
struct Best {
  T value;
  int index;
};

template <typename T, bool kIsMax>
Best<T, kIsMax> Better(Best<T, kIsMax> a, Best<T, kIsMax> b) {
  const bool a_is_nan = a.value != a.value, b_is_nan = b.value != b.value;
  const bool is_tie = (a.value == b.value) | (a_is_nan & b_is_nan);
  const bool wins =
      is_tie ? a.index < b.index : a_is_nan | (kIsMax ? a.value > b.value : a.value < b.value);
  return {wins ? a.value : b.value, wins ? a.index : b.index};
}

// Threefry-2x32 with 20 rounds (Salmon et al., 2011). A key's first word is its low half.
inline uint64_t Threefry(uint64_t key, uint32_t counter) {
  const uint32_t first = key, second = key >> 32;
  const uint32_t words[3] = {first, second, first ^ second ^ 0x1bd11bda};
  constexpr int kRotations[8] = {13, 15, 26, 6, 17, 29, 16, 24};
  uint32_t x = first, y = counter + second;
#pragma unroll
  for (int round = 0; round < 20; ++round) {
    const int bits = kRotations[round % 8], injection = round / 4 + 1;
    x += y;
    y = (y << bits | y >> (32 - bits)) ^ x;
    if (round % 4 == 3) x += words[injection % 3], y += words[(injection + 1) % 3] + injection;
  }
  return x | uint64_t{y} << 32;
}
