// Takes the place of the kernels' header. Each thread is a fiber, and they take turns at barriers.
#pragma once

#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <ucontext.h>

#include "on_host.h"

// The kernels declare these for themselves.
#define int64_t kernel_int64_t
#define uint64_t kernel_uint64_t
#include "common/types.cuh"

#define __global__
#define __grid_constant__
#define __launch_bounds__(...)

struct {
  unsigned x;
} threadIdx, blockIdx;
constexpr int kThreads = kForm.AllThreads();
char* shared_memory;
ucontext_t scheduler, fibers[kThreads];

inline void Yield() { swapcontext(fibers + threadIdx.x, &scheduler); }

inline void __syncthreads() {
  static long arrivals;
  const long awaited = (arrivals++ / kThreads + 1) * kThreads;
  while (arrivals < awaited) Yield();
}

inline float Widen(BFloat16 stored) { return FromBits(uint32_t{stored.bits} << 16); }
inline float Widen(Half stored) { return __builtin_bit_cast(_Float16, stored); }

template <typename Stored>
Stored RoundTo(float value) {
  if constexpr (kIsSame<Stored, Half>) return __builtin_bit_cast(Half, _Float16(value));
  const uint32_t bits = value == value ? __builtin_bit_cast(uint32_t, value) : 0x7fff0000;
  return {uint16_t((bits + 0x7fff + (bits >> 16 & 1)) >> 16)};
}

inline float Swap(float value, int lane_bit) {
  static float posted[2][kThreads];
  static bool phases[kThreads];
  const bool phase = phases[threadIdx.x] ^= true;
  posted[phase][threadIdx.x] = value;
  Yield();
  return posted[phase][threadIdx.x ^ lane_bit];
}

// A copy spoils its target when it starts, and arrives only when it is waited for.
struct Pending {
  char* to;
  const char* from;
  int bytes, group;
};
Pending pending[kThreads][4096];
int pending_count[kThreads], group_count[kThreads];

template <int kBytes>
void StartCopy(char* to, const char* from) {
  int& count = pending_count[threadIdx.x];
  if ((size_t(to) | size_t(from)) % kBytes != 0 || count == 4096) abort();
  memset(to, 0xff, kBytes);
  pending[threadIdx.x][count++] = {to, from, kBytes, group_count[threadIdx.x]};
}

template <bool, int kCount>
void LoadWeights(const float* from, float (&to)[kCount]) {
  if (size_t(from) % sizeof(to) != 0) abort();
  memcpy(to, from, sizeof(to));
}

template <typename T>
T __ldg(const T* from) {
  return *from;
}

inline double Roughly(double x) {
  const auto bits = __builtin_bit_cast(uint64_t, x) >> 32 << 32;
  return fabs(x) < 0x1p-1022 ? 0 * x : __builtin_bit_cast(double, bits);
}

inline double EstimateReciprocal(double x) { return Roughly(1 / Roughly(x)); }
inline double EstimateInverseSqrt(double x) { return Roughly(1 / sqrt(Roughly(x))); }

inline double erfinv(double y) {
  double low = -6, high = 6;
  for (int n = 0; n < 60; ++n) (erf((low + high) / 2) < y ? low : high) = (low + high) / 2;
  return fabs(y) < 1 ? low : fabs(y) == 1 ? y * INFINITY : NAN;
}

inline void PrefetchToL2(const char* from) { (void)*static_cast<const volatile char*>(from); }

inline void EndGroupOfCopies() { ++group_count[threadIdx.x]; }

template <int kGroupsLeft>
void AwaitCopies() {
  int left = 0;
  for (int n = 0; n < pending_count[threadIdx.x]; ++n) {
    const Pending copy = pending[threadIdx.x][n];
    if (copy.group < group_count[threadIdx.x] - kGroupsLeft) {
      memcpy(copy.to, copy.from, copy.bytes);
    } else {
      pending[threadIdx.x][left++] = copy;
    }
  }
  pending_count[threadIdx.x] = left;
}

inline void ForgetReads() {}
