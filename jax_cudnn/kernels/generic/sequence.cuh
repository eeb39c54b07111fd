// A thread's sequence, and the loop over its steps. A block's threads take its sequences in turn,
// and the sequences' elements lie in turn in shared memory.
#pragma once

#include "generic/math.cuh"
#include "tiled/arguments.h"

using Arguments = jax_cudnn::tiled::ArgumentsOf<kForm.arrays>;

constexpr int kSequences = kForm.sequences, kParts = kForm.threads / kSequences;

// Which of its sequence's threads this is.
inline int Part() { return threadIdx.x / kSequences; }

// `offset` counts the bytes of one sequence.
template <typename T>
T* SharedArray(int offset) {
  return reinterpret_cast<T*>(shared_memory + offset * kSequences);
}

template <typename T>
T& Shared(int offset, int index) {
  return SharedArray<T>(offset)[index * kSequences + threadIdx.x % kSequences];
}

// It starts early, since inputs are fetched a few steps ahead.
class Clock {
 public:
  explicit Clock(const Arguments& arguments) : steps_(arguments.steps) {}

  bool IsRunning() const { return step_ < steps_; }
  bool Steps() const { return step_ >= 0; }
  bool Fetches() const { return step_ < steps_ - kAhead; }
  int Entry(int ahead = 0) const {
    return kForm.is_reversed ? steps_ - 1 - step_ - ahead : step_ + ahead;
  }
  int FetchedEntry() const { return Entry(kAhead); }
  int Stage() const { return stage_; }
  int FetchedStage() const { return last_stage_; }

  // All threads have then left the last step, whose stage is free again.
  static void AwaitInputs() { AwaitCopies<kAhead - 1>(), __syncthreads(); }

  void Advance() {
    ++step_, last_stage_ = stage_;
    stage_ = stage_ == kAhead * kForm.stage_bytes ? 0 : stage_ + kForm.stage_bytes;
  }

 private:
  static constexpr int kAhead = kForm.stages - 1;

  const int steps_;
  int step_ = -kAhead, stage_ = kForm.stage_bytes, last_stage_ = 0;
};

class Sequence {
 public:
  // Threads past the last sequence repeat it, and so write the same values to the same places.
  explicit Sequence(const Arguments& arguments) : arguments_(arguments) {
    unsigned count = 1;
#pragma unroll
    for (int axis = 0; axis < kForm.group_axes; ++axis) count *= arguments.groups[axis];
    unsigned rest = Min(blockIdx.x * kSequences + threadIdx.x % kSequences, count - 1);
#pragma unroll
    for (int axis = kForm.group_axes - 1; axis > 0; --axis)
      group_[axis] = rest % arguments.groups[axis], rest /= arguments.groups[axis];
    group_[0] = rest;
  }

  template <typename T>
  T* At(int array, int entry) const {
    const auto& address = arguments_.arrays[array];
    int64_t offset = 0;
#pragma unroll
    for (int axis = 0; axis < kForm.group_axes; ++axis)
      offset += group_[axis] * address.group_strides[axis];
    return reinterpret_cast<T*>(address.data + offset + entry * address.time_stride);
  }

  template <typename T>
  T Read(int array, int index) const {
    return __ldg(At<T>(array, 0) + index);
  }

  template <typename T, int kCount>
  void Fetch(int array, const Clock& clock, int offset) const {
    const T* from = At<T>(array, clock.FetchedEntry()) + Part();
    T* to = &Shared<T>(clock.FetchedStage() + offset, Part());
#pragma unroll 16
    for (int first = 0; first < kCount; first += kParts) {
      if (kCount % kParts == 0 || first + Part() < kCount)
        StartCopy<sizeof(T)>(reinterpret_cast<char*>(to + first * kSequences),
                             reinterpret_cast<const char*>(from + first));
    }
  }

 private:
  const Arguments& arguments_;
  unsigned group_[kForm.group_axes];
};
