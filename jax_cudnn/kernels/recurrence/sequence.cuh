// A cell thread's cursors into the arrays that have a row for each step.
#pragma once

#include "recurrence/place.cuh"

// Memory is prefetched into L2 this many steps before it is loaded.
constexpr int kPrefetchSteps = 4;

// `kCount` values in each of `kPlanes` planes of an array shaped [M, T, B, D, kPlanes, kWidth].
template <int kPlanes = 1, typename T = Element, int kWidth = kHidden, int kCount = kUnits>
class Sequence {
 public:
  Sequence() = default;
  Sequence(const void* array, const Place& at)
      : step_stride_(at.step_rows * kRow),
        now_(static_cast<T*>(const_cast<void*>(array)) + at.first_row * kRow +
             (kWidth == 1 ? 0 : at.unit)) {}

  Pack<T, kCount> Load(int group, int plane = 0) const {
    return Pack<T, kCount>::Load(At(group, plane));
  }

  // Stores `value(plane, 0)` to `value(plane, kCount - 1)` in each plane.
  template <typename Function>
  void Store(int group, Function value) const {
#pragma unroll
    for (int plane = 0; plane < kPlanes; ++plane)
      Pack<T, kCount>::Of([&](int u) { return value(plane, u); }).Store(At(group, plane));
  }

  void StoreZeros(int group) const {
#pragma unroll
    for (int plane = 0; plane < kPlanes; ++plane) Pack<T, kCount>{}.Store(At(group, plane));
  }

  // Neighbouring lanes prefetch different planes, so one instruction covers them all.
  void Prefetch(int group) const {
    if constexpr (kPlanes == 0) return;
    asm volatile("prefetch.global.L2 [%0];" ::"l"(At(group, threadIdx.x % IntMax(kPlanes, 1)) +
                                                  kPrefetchSteps * step_stride_));
  }

  void Advance(int steps) { now_ += steps * step_stride_; }

 private:
  static constexpr int kRow = kPlanes * kWidth;

  T* At(int group, int plane) const {
    return now_ + (group * kGroupSize * kDirections * kRow + plane * kWidth);
  }

  int64_t step_stride_;
  T* now_;
};

// Cursors into several arrays, each of which has one plane.
template <int kArrays>
class Sequences {
 public:
  Sequences(void* const* arrays, const Place& at) {
#pragma unroll
    for (int n = 0; n < kArrays; ++n) sequences_[n] = {arrays[n], at};
  }

  const Sequence<>& operator[](int n) const { return sequences_[n]; }

  template <typename Function>
  void Store(int group, Function value) const {
#pragma unroll
    for (int n = 0; n < kArrays; ++n)
      sequences_[n].Store(group, [&](int, int u) { return value(n, u); });
  }

  void StoreZeros(int group) const {
    Store(group, [](int, int) { return 0.f; });
  }

  void Advance(int steps) {
#pragma unroll
    for (Sequence<>& sequence : sequences_) sequence.Advance(steps);
  }

 private:
  Sequence<> sequences_[kArrays];
};

// A few values that all of a sequence's units share.
template <int kValues>
struct Scalars : Sequence<kValues, float, 1, 1> {
  using Base = Sequence<kValues, float, 1, 1>;
  using Base::Base;

  using Loaded = float[IntMax(kValues, 1)];

  void Load(int group, Loaded& loaded) const {
#pragma unroll
    for (int n = 0; n < kValues; ++n) loaded[n] = Base::Load(group, n)[0];
  }
};

// Says which steps are padding, and which reset the state. A layer with neither reads nothing.
class Flags {
 public:
  using Loaded = Pack<unsigned char, 1>;

  struct Step {
    bool is_skipped, is_reset;

    // Both select and never multiply by a mask, so that no NaN crosses a skip or a reset.
    float IfSkipped(float a, float b) const {
      return kLayer.has_skips || kHasIdleUnits ? Select(is_skipped, a, b) : b;
    }
    float IfReset(float a, float b) const { return kLayer.has_resets ? Select(is_reset, a, b) : b; }
  };

  Flags(const Arguments& arguments, const Place& at)
      : flags_(arguments.flags, at), has_units_(at.HasUnits()) {}

  Loaded Load(int group) const { return kAreRead ? flags_.Load(group) : Loaded{}; }
  void Prefetch(int group) const {
    if (kAreRead) flags_.Prefetch(group);
  }
  void Advance(int steps) { flags_.Advance(steps); }

  // Units past the hidden size skip every step, which keeps them at 0.
  Step Decode(Loaded loaded) const {
    return {.is_skipped = !has_units_ || (kLayer.has_skips && loaded.words[0] & kSkip),
            .is_reset = kLayer.has_resets && loaded.words[0] & kReset};
  }

 private:
  static constexpr bool kAreRead = kLayer.has_skips || kLayer.has_resets;

  Sequence<1, unsigned char, 1, 1> flags_;
  const bool has_units_;
};
