// Short vectors that move between memory and registers in one piece.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>

namespace jax_cudnn::fused {

// N values of type T, held as raw words. Unpacking waits for the load, so it is left until use.
template <typename T, int N>
struct Pack {
  static constexpr int kBytes = N * sizeof(T), kWords = (kBytes + 3) / 4;
  uint32_t words[kWords];

  // Volatile, so that the compiler doesn't sink a load that is meant to run a step ahead.
  __device__ static Pack Load(const T* from) {
    Pack pack;
    uint32_t* w = pack.words;
    if constexpr (kBytes == 1) {
      asm volatile("ld.global.nc.u8 %0, [%1];" : "=r"(w[0]) : "l"(from));
    } else if constexpr (kBytes == 2) {
      asm volatile("ld.global.nc.u16 %0, [%1];" : "=r"(w[0]) : "l"(from));
    } else if constexpr (kBytes == 4) {
      asm volatile("ld.global.nc.u32 %0, [%1];" : "=r"(w[0]) : "l"(from));
    } else if constexpr (kBytes == 8) {
      asm volatile("ld.global.nc.v2.u32 {%0, %1}, [%2];" : "=r"(w[0]), "=r"(w[1]) : "l"(from));
    } else {
#pragma unroll
      for (int i = 0; i < kWords; i += 4) {
        asm volatile("ld.global.nc.v4.u32 {%0, %1, %2, %3}, [%4];"
                     : "=r"(w[i]), "=r"(w[i + 1]), "=r"(w[i + 2]), "=r"(w[i + 3])
                     : "l"(reinterpret_cast<const uint32_t*>(from) + i));
      }
    }
    return pack;
  }

  // Rounds `value(0)` to `value(N - 1)`.
  template <typename Function>
  __device__ static Pack Of(Function value) {
    Pack pack;
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      if constexpr (sizeof(T) == 4) {
        pack.words[i] = __float_as_uint(value(i));
      } else {
        const float low = value(2 * i), high = N > 1 ? value(N > 1 ? 2 * i + 1 : 0) : 0.f;
        if constexpr (std::is_same_v<T, __half>) {
          asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pack.words[i]) : "f"(high), "f"(low));
        } else {
          asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pack.words[i]) : "f"(high), "f"(low));
        }
      }
    }
    return pack;
  }

  __device__ void Store(T* to) const {
    if constexpr (kBytes == 2) {
      *reinterpret_cast<uint16_t*>(to) = words[0];
    } else if constexpr (kBytes == 4) {
      *reinterpret_cast<uint32_t*>(to) = words[0];
    } else if constexpr (kBytes == 8) {
      *reinterpret_cast<uint2*>(to) = {words[0], words[1]};
    } else {
#pragma unroll
      for (int i = 0; i < kWords; i += 4) {
        reinterpret_cast<uint4*>(to)[i / 4] = {words[i], words[i + 1], words[i + 2], words[i + 3]};
      }
    }
  }

  __device__ float operator[](int i) const {
    if constexpr (sizeof(T) == 4) {
      return __uint_as_float(words[i]);
    } else if constexpr (std::is_same_v<T, __half>) {
      return __half2float(__ushort_as_half(words[i / 2] >> (i % 2 * 16)));
    } else {
      return __uint_as_float(i % 2 ? words[i / 2] & 0xffff0000 : words[i / 2] << 16);
    }
  }
};

// Stores `value(0)` to `value(N - 1)`.
template <int N, typename T, typename Function>
__device__ void Store(T* to, Function value) {
  Pack<T, N>::Of(value).Store(to);
}

__device__ inline void PrefetchToL2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

}  // namespace jax_cudnn::fused
