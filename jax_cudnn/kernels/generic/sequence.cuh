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

template <typename T, int kCount>
struct alignas(sizeof(T) * kCount < 16 ? sizeof(T) * kCount : 16) Vector {
  T values[kCount];
};

template <typename T, typename... Values>
void Store(T& first, Values... values) {
  reinterpret_cast<Vector<T, sizeof...(Values)>&>(first) = {{T(values)...}};
}

// Goes through time in runs. It starts two runs early, since inputs are fetched so far ahead.
class Clock {
 public:
  explicit Clock(const Arguments& arguments) : steps_(arguments.steps) {}

  bool IsRunning() const { return first_ < steps_; }
  void NextRun() { first_ += kForm.run, fetched_stage_ = stage_, stage_ = After(stage_); }

  // All threads have then left the last run, whose stage is free again.
  static void AwaitInputs() { AwaitCopies<kAhead - 1>(), __syncthreads(); }

  // These take a step's number in the run.
  int Steps() const { return first_ < 0 ? 0 : Min(kForm.run, steps_ - first_); }
  int Entry(int n) const { return kForm.is_reversed ? steps_ - 1 - first_ - n : first_ + n; }
  int Inputs(int n) const { return stage_ + n * kForm.step_bytes; }

  bool Fetches(int n) const { return n < steps_ - kAhead * kForm.run - first_; }
  int FetchedEntry(int n) const { return Entry(kAhead * kForm.run + n); }
  int FetchedInputs(int n) const { return fetched_stage_ + n * kForm.step_bytes; }

 private:
  static constexpr int kAhead = 2, kStageBytes = kForm.run * kForm.step_bytes;

  static int After(int stage) { return stage == kAhead * kStageBytes ? 0 : stage + kStageBytes; }

  const int steps_;
  int first_ = -kAhead * kForm.run, stage_ = kStageBytes, fetched_stage_ = 0;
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
#pragma unroll 4
    for (int first = 0; first < kForm.run * kCount; first += kParts) {
      const int n = unsigned(first + Part()) / kCount, index = unsigned(first + Part()) % kCount;
      if (n < kForm.run && clock.Fetches(n))
        StartCopy<sizeof(T)>(
            reinterpret_cast<char*>(&Shared<T>(clock.FetchedInputs(n) + offset, index)),
            reinterpret_cast<const char*>(At<T>(array, clock.FetchedEntry(n)) + index));
    }
  }

 private:
  const Arguments& arguments_;
  unsigned group_[kForm.group_axes];
};
