// A block's share of the arrays: a few units of one group, for one chunk of time. What has an entry
// for each step passes through shared memory, a run of steps at a time.
#pragma once

#include "tiled/arguments.h"

using jax_cudnn::tiled::Arguments;

constexpr int kRun = kForm.run, kWarps = kForm.threads / 32;
constexpr int kBlockUnits = Least(kForm.threads / kForm.lanes, kForm.units);
constexpr int kUnitBlocks = DivideUp(kForm.units, kBlockUnits);
constexpr bool kAllThreadsWork =
    kForm.copiers == 0 && kForm.units % (kForm.threads / kForm.lanes) == 0;

class Block {
 public:
  explicit Block(const Arguments& arguments) : arguments_(arguments) {
    unsigned rest = blockIdx.x / kUnitBlocks;
#pragma unroll
    for (int axis = kForm.group_axes - 1; axis >= 0; --axis)
      group_[axis] = rest % arguments.groups[axis], rest /= arguments.groups[axis];
    chunk = rest;
    first_step_ = chunk * arguments.chunk_steps;
    steps_ = Least(arguments.chunk_steps, arguments.steps - first_step_);
    runs = (steps_ - 1) / kRun + 1;
  }

  static bool Steps() { return kForm.copiers == 0 || threadIdx.x < kForm.threads; }
  int StepsOf(int run) const { return Least(kRun, steps_ - run * kRun); }
  int SegmentOf(int run) const { return (first_step_ / kRun + run) / kForm.segment_runs; }

  // These three serve the lists that have no tiles, whose arrays start at `kFirst`.
  template <int kFirst, typename List>
  void Load(int entry, List& list) const {
    list.Each([&]<typename A>(A, auto& value) {
      ReadValue<A>(Piece<A>(kFirst + A::kIndex, entry), unit_, value);
    });
  }

  template <int kFirst, typename List>
  void Prefetch(int entry, List& list) const {
    list.Each([&]<typename A>(A, auto&) {
      PrefetchToL2(Piece<A>(kFirst + A::kIndex, entry) + unit_ * kUnitBytes<A>);
    });
  }

  template <int kFirst, typename List>
  void Store(int entry, List& list) const {
    list.Each([&]<typename A>(A, auto& value) {
      if (is_working_) WriteValue<A>(Piece<A>(kFirst + A::kIndex, entry), unit_, value);
    });
  }

  // Starts to copy a run's tiles into a stage.
  template <typename List>
  void Fetch(int run, int stage) const {
    List().Each([&]<typename A>(A, auto&) {
      EachPart<A>(run, [&]<int kBytes>(int i, int offset, char* global) {
        StartCopy<kBytes>(Tile<A>(stage) + i * A::kPitch + offset, global);
      });
    });
  }

  // Waits for the oldest stage. All threads have then left the stage before it, and the results.
  static void AwaitStage() { AwaitCopies<kForm.stages - 2>(), __syncthreads(); }

  // Calls `function(i, list)` with each step of a run. Only a whole run is unrolled.
  template <typename List, bool kIsWhole, bool kFromLast, typename Function>
  void EachStep(int stage, int count, Function function) const {
    const auto step = [&](int n) { return kFromLast ? (kIsWhole ? kRun : count) - 1 - n : n; };
    if constexpr (kIsWhole) {
      // The compiler can't move a read above the writes of an earlier step.
      List lists[kRun];
#pragma unroll
      for (int n = -kForm.ahead; n < kRun; ++n) {
        if (n + kForm.ahead < kRun) Read(stage, step(n + kForm.ahead), lists[n + kForm.ahead]);
        if (n >= 0) function(step(n), lists[n]);
      }
    } else {
#pragma unroll 1
      for (int n = 0; n < count; ++n) {
        List list;
        Read(stage, step(n), list);
        function(step(n), list);
      }
    }
  }

  // Puts a step's results in their tiles. One that lacks the units gets a sum for each warp.
  template <typename List>
  void Write(int i, List& list) const {
    list.Each([&]<typename A, typename T, int kCount>(A, T(&value)[kCount]) {
      char* tile = Tile<A>(kForm.stages);
      if constexpr (A::kHasUnits) {
        if (is_working_) WriteValue<A>(tile + i * A::kPitch, unit_, value);
      } else {
#pragma unroll
        for (int r = 0; r < kCount; ++r) value[r] = is_working_ ? value[r] : T{};
        WriteSumOverUnits<A>(tile + (i * kWarps + threadIdx.x / 32) * A::kPitch, value);
      }
    });
  }

  template <typename List>
  void Flush(int run) const {
    if constexpr (List::kCount > 0) __syncthreads();
    List().Each([&]<typename A>(A, auto&) {
      EachPart<A, true>(run, [&]<int kBytes>(int i, int offset, char* global) {
        using Part = Packet<float, kBytes / 4>;
        constexpr int kTerms = A::kHasUnits ? 1 : kWarps;
        const char* first = Tile<A>(kForm.stages) + i * kTerms * A::kPitch + offset;
        Part sum = *reinterpret_cast<const Part*>(first);
#pragma unroll
        for (int warp = 1; warp < kTerms; ++warp) {
          const Part term = *reinterpret_cast<const Part*>(first + warp * A::kPitch);
#pragma unroll
          for (int n = 0; n < kBytes / 4; ++n) sum.values[n] += term.values[n];
        }
        *reinterpret_cast<Part*>(global) = sum;
      });
    });
  }

  int chunk, runs;

 private:
  template <typename A>
  static constexpr int kUnitBytes = kWidth<A> * sizeof(typename A::Stored);

  // The results' tiles follow the last stage.
  template <typename A>
  static char* Tile(int stage) {
    return shared_memory + stage * kForm.stage_bytes + A::kOffset;
  }

  // This block's part of an entry. A result that lacks the units has a part for each block.
  template <typename A, bool kIsResult = false>
  char* Piece(int index, int entry) const {
    const auto& address = arguments_.arrays[index];
    int64_t offset =
        unit_block_ * int64_t{(A::kHasUnits ? kBlockUnits : kIsResult) * kUnitBytes<A>};
#pragma unroll
    for (int axis = 0; axis < kForm.group_axes; ++axis)
      offset += group_[axis] * address.group_strides[axis];
    return address.data + offset + entry * address.time_stride;
  }

  // Shares out a run's tile among the threads, in parts of 4 to 16 bytes.
  template <typename A, bool kIsResult = false, typename Function>
  void EachPart(int run, Function function) const {
    constexpr int kUnits = A::kHasUnits ? kBlockUnits : 1, kAll = A::kHasUnits ? kForm.units : 1;
    constexpr int kBytes = Alignment(Alignment(kUnits | kAll, 16) * kUnitBytes<A>, 16);
    constexpr int kParts = kUnits * kUnitBytes<A> / kBytes;
    static_assert(kBytes >= 4);
    const int count = StepsOf(run), start = first_step_ + run * kRun;
#pragma unroll
    for (int first = 0; first < kRun * kParts; first += kForm.AllThreads()) {
      const int i = (first + threadIdx.x) / kParts,
                offset = (first + threadIdx.x) % kParts * kBytes;
      const int entry = kForm.is_reversed ? arguments_.steps - 1 - start - i : start + i;
      if (i < count && (kAll % kUnits == 0 || offset < units_ * kUnitBytes<A>))
        function.template operator()<kBytes>(i, offset,
                                             Piece<A, kIsResult>(A::kIndex, entry) + offset);
    }
  }

  template <typename List>
  void Read(int stage, int i, List& list) const {
    list.Each([&]<typename A>(A, auto& value) {
      ReadValue<A>(Tile<A>(stage) + i * A::kPitch, A::kHasUnits ? unit_ : 0, value);
    });
  }

  const Arguments& arguments_;
  const int unit_block_ = blockIdx.x % kUnitBlocks;
  const int units_ = Least(kBlockUnits, kForm.units - unit_block_ * kBlockUnits);
  // A thread with no unit repeats the first, since it must take part in the swaps.
  const bool is_working_ = kAllThreadsWork || int(threadIdx.x / kForm.lanes) < units_;
  const int unit_ = is_working_ ? threadIdx.x / kForm.lanes : 0;
  unsigned group_[kForm.group_axes];
  int first_step_, steps_;
};

inline int StageAfter(int stage) { return stage + 1 == kForm.stages ? 0 : stage + 1; }
inline int StageBefore(int stage) { return (stage == 0 ? kForm.stages : stage) - 1; }
