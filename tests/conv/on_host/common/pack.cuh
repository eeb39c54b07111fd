// Takes the place of the kernels' header, which is written in PTX.
#pragma once

#include "common/types.cuh"

template <typename T, int N>
struct Pack {
  T values[N];

  static Pack Load(const T* from) { return *Aligned(from); }
  static Pack LoadIf(bool condition, const T* from) { return condition ? Load(from) : Pack{}; }

  void StoreIf(bool condition, T* to) const {
    if (condition) *Aligned(to) = *this;
  }

  template <typename Function>
  static Pack Of(Function value) {
    Pack pack;
    for (int i = 0; i < N; ++i) {
      const float exact = value(i);
      const uint32_t bits = exact == exact ? __builtin_bit_cast(uint32_t, exact) : 0x7fff0000;
      if constexpr (kIsSame<T, float>) pack.values[i] = exact;
      if constexpr (kIsSame<T, Half>) pack.values[i] = __builtin_bit_cast(T, _Float16(exact));
      if constexpr (kIsSame<T, BFloat16>)
        pack.values[i].bits = (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
    }
    return pack;
  }

  float operator[](int i) const {
    if constexpr (kIsSame<T, float>) return values[i];
    if constexpr (kIsSame<T, Half>) return __builtin_bit_cast(_Float16, values[i]);
    if constexpr (kIsSame<T, BFloat16>) return __builtin_bit_cast(float, values[i].bits << 16);
  }

  static Pack* Aligned(const T* address) {
    if (uint64_t(address) % sizeof(Pack) != 0) abort();
    return (Pack*)address;
  }
};
