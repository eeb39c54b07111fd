// A cell thread's way through the arrays that have a row for each step.
#pragma once

#include "fused/tiling.cuh"

namespace jax_cudnn::fused {

// How many steps ahead of its load memory is asked into L2.
constexpr int kPrefetchSteps = 4;

// `kCount` values in each of `kPlanes` planes of an array shaped [M, T, B, D, kPlanes, width].
template <typename T, typename Tiling, int kPlanes = 1, int kCount = Tiling::kThreadUnits>
class Sequence {
 public:
  __device__ Sequence(const void* array, const Arguments& arguments, const Place<Tiling>& at)
      : Sequence(array, arguments.hidden, at.unit, arguments, at) {}

  __device__ Pack<T, kCount> Load(int group, int plane = 0) const {
    return Pack<T, kCount>::Load(At(group, plane));
  }

  // Stores `value(0)` to `value(kCount - 1)`.
  template <typename Function>
  __device__ void Store(int group, int plane, Function value) const {
    Pack<T, kCount>::Of(value).Store(At(group, plane));
  }

  __device__ void StoreZeros(int group) const {
#pragma unroll
    for (int plane = 0; plane < kPlanes; ++plane) Pack<T, kCount>{}.Store(At(group, plane));
  }

  // Neighbouring lanes ask for different planes, which covers them all in one instruction.
  __device__ void Prefetch(int group) const {
    asm volatile("prefetch.global.L2 [%0];" ::"l"(At(group, threadIdx.x % kPlanes) +
                                                  kPrefetchSteps * step_stride_));
  }

  __device__ void Advance() { now_ += step_stride_; }

 protected:
  __device__ Sequence(const void* array, int width, int first, const Arguments& arguments,
                      const Place<Tiling>& at)
      : width_(width),
        group_stride_(Tiling::kGroupSize * arguments.directions * kPlanes * width),
        step_stride_(at.step_rows * kPlanes * width),
        now_(static_cast<T*>(const_cast<void*>(array)) + at.first_row * kPlanes * width + first) {}

 private:
  __device__ T* At(int group, int plane) const {
    return now_ + (group * group_stride_ + plane * width_);
  }

  const int width_, group_stride_;
  const int64_t step_stride_;
  T* now_;
};

template <typename Tiling>
struct Flags : Sequence<uint8_t, Tiling, 1, 1> {
  __device__ Flags(const Arguments& arguments, const Place<Tiling>& at)
      : Sequence<uint8_t, Tiling, 1, 1>(arguments.flags, 1, 0, arguments, at) {}
};

template <typename... Sequences>
__device__ void AdvanceAll(Sequences&... sequences) {
  (sequences.Advance(), ...);
}

}  // namespace jax_cudnn::fused
