// Who works on what.
#pragma once

#include "fused/arguments.h"

namespace jax_cudnn::fused {

constexpr int kWarps = kThreads / 32;

// A cluster serves groups of 8 sequences, for one direction of one set of weights. Its blocks
// share out the units. A thread owns a few neighbouring units, of one sequence in each group.
template <int kBlocks_, int kThreadUnits_, int kGroups_>
struct Tiling {
  static constexpr int kBlocks = kBlocks_, kThreadUnits = kThreadUnits_, kGroups = kGroups_;
  static constexpr int kBlockUnits = 32 * kThreadUnits, kHidden = kBlocks * kBlockUnits;
  static constexpr int kSequences = 8 * kGroups;
};

// One thread's place in the work, and in the arrays of `Arguments`.
template <typename Tiling>
struct Place {
  // How many steps ahead memory is asked into L2. From there it is loaded one step ahead.
  static constexpr int kPrefetchSteps = 4;

  // `backward` walks the steps from last to first.
  __device__ Place(const Arguments& arguments, bool backward) {
    const int clusters = (arguments.batch - 1) / Tiling::kSequences + 1;
    const int cluster = blockIdx.x / Tiling::kBlocks;
    network = cluster / clusters;
    const int64_t member = network / arguments.directions, batch = arguments.batch;
    const int direction = network % arguments.directions;
    const bool descends = (direction == 1 || arguments.starts_reversed) != backward;
    const int64_t time = member * arguments.steps + (descends ? arguments.steps - 1 : 0);
    stride = (descends ? -batch : batch) * arguments.directions;
#pragma unroll
    for (int group = 0; group < Tiling::kGroups; ++group) {
      // A thread past the end of the batch repeats the last sequence, and stores nothing.
      const int wanted = cluster % clusters * Tiling::kSequences + 8 * group + sequence;
      const int actual = min(wanted, arguments.batch - 1);
      is_real[group] = wanted == actual;
      rows[group] = (time * batch + actual) * arguments.directions + direction;
      state_rows[group] = network * batch + actual;
    }
  }

  // The offset of this thread's first unit in a row.
  __device__ int64_t Offset(int64_t row) const { return row * Tiling::kHidden + unit; }

  __device__ void Advance() {
#pragma unroll
    for (int64_t& row : rows) row += stride;
  }

  const unsigned lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  const unsigned block = blockIdx.x % Tiling::kBlocks;
  // An `mma` leaves a lane with two sequences. Lanes 16 apart trade, and keep one each.
  const bool is_odd = lane >= 16;
  const unsigned sequence = 2 * (lane % 4) + is_odd;
  const unsigned block_unit = (4 * warp + lane / 4 % 4) * Tiling::kThreadUnits;
  const unsigned unit = block * Tiling::kBlockUnits + block_unit;

  int network;                          // in [M, D]
  int64_t rows[Tiling::kGroups];        // in [M, T, B, D], at the current step
  int64_t stride;                       // from one step's row to the next's
  int64_t state_rows[Tiling::kGroups];  // in [M, D, B]
  bool is_real[Tiling::kGroups];
};

// The largest `value` among the four lanes of a warp that share a sequence.
__device__ inline float MaxOverSequence(float value) {
  value = fmaxf(value, __shfl_xor_sync(~0u, value, 4));
  return fmaxf(value, __shfl_xor_sync(~0u, value, 8));
}

}  // namespace jax_cudnn::fused
