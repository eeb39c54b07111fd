// The values of an emitted step: complex numbers, and rows that a few lanes share.
#pragma once

#include "tiled/machine.cuh"

constexpr bool kIsExact = true;

struct alignas(8) Complex {
  float real, imag;
};

inline Complex operator+(Complex a, Complex b) { return {a.real + b.real, a.imag + b.imag}; }
inline Complex operator-(Complex a, Complex b) { return {a.real - b.real, a.imag - b.imag}; }
inline Complex operator-(Complex a) { return {-a.real, -a.imag}; }
inline Complex operator*(Complex a, Complex b) {
  return {a.real * b.real - a.imag * b.imag, a.real * b.imag + a.imag * b.real};
}

// A real exponent keeps an imaginary part of 0 when it overflows, as in XLA.
inline Complex ComplexExp(Complex z) {
  const float size = expf(z.real);
  return {size * cosf(z.imag), z.imag == 0 ? z.imag : size * sinf(z.imag)};
}

inline Complex Swap(Complex z, int lane_bit) {
  return {Swap(z.real, lane_bit), Swap(z.imag, lane_bit)};
}

template <typename T>
T Widen(T stored) {
  return stored;
}

template <typename Stored, typename T>
Stored Narrow(T value) {
  if constexpr (sizeof(Stored) == 2) {
    return RoundTo<Stored>(value);
  } else {
    return value;
  }
}

constexpr int DivideUp(int a, int b) { return (a + b - 1) / b; }
constexpr int Least(int a, int b) { return a < b ? a : b; }
// The largest power of two that divides `n`, up to `most`.
constexpr int Alignment(int n, int most) { return Least(n & -n, most); }

// A lane holds `kHeld` elements of a row. It takes them `kPacked` at a time, in turn with the other
// lanes, so that their reads fall in different banks.
constexpr int kHeld = DivideUp(kForm.row_size, kForm.lanes);
constexpr int kPacked = Alignment(kHeld | kForm.row_size, 4);

inline int Lane() { return threadIdx.x % kForm.lanes; }
inline int IndexInRow(int r) {
  return (r / kPacked * kForm.lanes + Lane()) * kPacked + r % kPacked;
}
inline bool IsInRow(int r) {
  return kHeld * kForm.lanes == kForm.row_size || IndexInRow(r) < kForm.row_size;
}

// Gives every lane of a unit the same sum of `element(r)` over the row.
template <typename Function>
auto SumOverRow(Function element) {
  using T = decltype(element(0));
  T sum = IsInRow(0) ? element(0) : T{};
#pragma unroll
  for (int r = 1; r < kHeld; ++r) sum = IsInRow(r) ? sum + element(r) : sum;
#pragma unroll
  for (int bit = 1; bit < kForm.lanes; bit *= 2) sum = sum + Swap(sum, bit);
  return sum;
}

template <typename Stored, int kCount>
struct alignas(Least(sizeof(Stored) * kCount, 16)) Packet {
  Stored values[kCount];
};

template <typename A>
constexpr int kWidth = A::kHasRow ? kForm.row_size : 1;

// Reads this lane's part of a unit's value. An element past the row's end repeats an earlier one.
template <typename A, typename T, int kCount>
void ReadValue(const char* from, int unit, T (&value)[kCount]) {
  const auto* first = reinterpret_cast<const A::Stored*>(from) + unit * kWidth<A>;
  if constexpr (A::kHasRow) {
#pragma unroll
    for (int r = 0; r < kHeld; r += kPacked) {
      const auto packet = *reinterpret_cast<const Packet<typename A::Stored, kPacked>*>(
          first + (IsInRow(r) ? IndexInRow(r) : 0));
#pragma unroll
      for (int n = 0; n < kPacked; ++n) value[r + n] = Widen(packet.values[n]);
    }
  } else {
    value[0] = Widen(*first);
  }
}

template <typename A, typename T, int kCount>
void WriteValue(char* to, int unit, const T (&value)[kCount]) {
  using Stored = A::Stored;
  Stored* first = reinterpret_cast<Stored*>(to) + unit * kWidth<A>;
  if constexpr (A::kHasRow) {
#pragma unroll
    for (int r = 0; r < kHeld; r += kPacked) {
      Packet<Stored, kPacked> packet;
#pragma unroll
      for (int n = 0; n < kPacked; ++n) packet.values[n] = Narrow<Stored>(value[r + n]);
      if (IsInRow(r)) *reinterpret_cast<decltype(packet)*>(first + IndexInRow(r)) = packet;
    }
  } else if (Lane() == 0) {
    *first = Narrow<Stored>(value[0]);
  }
}

// Writes the sum of a value over a warp's units. At each swap a lane hands on half of its elements,
// so the sums take about one swap for each element, and end up spread over the lanes.
template <typename A, int kBit = kForm.lanes, typename T, int kCount>
void WriteSumOverUnits(char* to, const T (&value)[kCount], int first = 0, bool is_owner = true) {
  const bool is_upper = threadIdx.x & kBit;
  if constexpr (kBit == 32) {
#pragma unroll
    for (int n = 0; n < kCount; ++n) {
      if (is_owner && (A::kHasRow ? IsInRow(first + n) : Lane() == 0))
        reinterpret_cast<T*>(to)[A::kHasRow ? IndexInRow(first + n) : 0] = value[n];
    }
  } else if constexpr (kCount % 2 == 0) {
    T sums[kCount / 2];
#pragma unroll
    for (int n = 0; n < kCount / 2; ++n) {
      const T lower = value[n], upper = value[kCount / 2 + n];
      sums[n] = (is_upper ? upper : lower) + Swap(is_upper ? lower : upper, kBit);
    }
    WriteSumOverUnits<A, 2 * kBit>(to, sums, first + is_upper * (kCount / 2), is_owner);
  } else {
    T sums[kCount];
#pragma unroll
    for (int n = 0; n < kCount; ++n) sums[n] = value[n] + Swap(value[n], kBit);
    WriteSumOverUnits<A, 2 * kBit>(to, sums, first, is_owner && !is_upper);
  }
}
