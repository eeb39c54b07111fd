// Who works on what.
#pragma once

#include "fused/arguments.h"
#include "fused/scale.cuh"

namespace jax_cudnn::fused {

// A cluster serves a few groups of 4 or 8 sequences, for one direction of one set of weights. Its
// blocks share out the units. The groups take turns: while one is multiplied, another is stepped or
// on its way. A cell thread owns a few neighbouring units, of one sequence in each group.
template <int kBlocks_, int kBlockUnits_, int kGroups_, int kGroupSize_>
struct Tiling {
  static constexpr int kBlocks = kBlocks_, kBlockUnits = kBlockUnits_;
  static constexpr int kGroups = kGroups_, kGroupSize = kGroupSize_;
  static constexpr int kHidden = kBlocks * kBlockUnits, kSequences = kGroups * kGroupSize;
  static constexpr int kSequenceLanes = kCellThreads / kGroupSize;
  static constexpr int kThreadUnits = kBlockUnits / kSequenceLanes;
  static_assert(kUnitAlignment % kThreadUnits == 0);

  __device__ static unsigned Block() { return blockIdx.x % kBlocks; }
  __device__ static int Cluster() { return blockIdx.x / kBlocks; }
  __device__ static int ClustersEach(const Arguments& arguments) {
    return (arguments.batch - 1) / kSequences + 1;
  }
  // This cluster's index in [M, D].
  __device__ static int64_t Network(const Arguments& arguments) {
    return Cluster() / ClustersEach(arguments);
  }
};

// A cell thread's place in the work. One past the last unit or sequence skips every step, and
// neither loads nor stores.
template <typename Tiling>
struct Place {
  // `backward` walks the steps from last to first.
  __device__ Place(const Arguments& arguments, bool backward) {
    const int64_t network = Tiling::Network(arguments), batch = arguments.batch;
    const int64_t member = network / arguments.directions;
    const int direction = network % arguments.directions;
    const bool descends = (direction == 1 || arguments.starts_reversed) != backward;
    const int64_t time = member * arguments.steps + (descends ? arguments.steps - 1 : 0);
    const int64_t first =
        int64_t{Tiling::Cluster() % Tiling::ClustersEach(arguments)} * Tiling::kSequences +
        sequence;
    first_row = (time * batch + first) * arguments.directions + direction;
    step_rows = (descends ? -batch : batch) * arguments.directions;
    state_row = network * batch + first;
    sequences_left = batch - first;
    real_sequences_left = unit < arguments.hidden ? sequences_left : 0;
  }

  __device__ bool HasSequence(int group) const {
    return group * Tiling::kGroupSize < sequences_left;
  }
  __device__ bool IsReal(int group) const {
    return group * Tiling::kGroupSize < real_sequences_left;
  }

  // This thread's units in one plane of an array shaped [M, D, B, planes, H].
  template <typename T>
  __device__ T* InStates(T* array, int hidden, int group, int planes = 1, int plane = 0) const {
    return array + ((state_row + group * Tiling::kGroupSize) * planes + plane) * hidden + unit;
  }

  // The largest of the non-negative values of the lanes that share a sequence.
  __device__ float MaxOverSequence(float value) const {
    if constexpr (Tiling::kSequenceLanes == 32) return MaxOverWarp(value);
    const bool is_odd = sequence % 2;
    const float even = MaxOverWarp(is_odd ? 0 : value), odd = MaxOverWarp(is_odd ? value : 0);
    return is_odd ? odd : even;
  }

  const unsigned sequence = threadIdx.x / Tiling::kSequenceLanes;  // in its group
  const unsigned block_unit = threadIdx.x % Tiling::kSequenceLanes * Tiling::kThreadUnits;
  const int unit = Tiling::Block() * Tiling::kBlockUnits + block_unit;
  int64_t first_row, step_rows;  // in [M, T, B, D], for the first group
  int64_t state_row;             // in [M, D, B]
  int sequences_left, real_sequences_left;
};

}  // namespace jax_cudnn::fused
