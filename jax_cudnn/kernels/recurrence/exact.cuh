// Matmuls with float32's full precision and range. They use plain multiply-adds, because a tensor
// core rounds its sums towards zero, and a long memory accumulates that bias.
#pragma once

#include "recurrence/matmul.cuh"

// A lane's sums for `kRows` rows, over its own columns, for each of a group's `kSlots` sequences.
template <int kRows, int kSlots = kTiling.GroupSequences()>
class ExactSums {
 public:
  // Accumulates four more columns. `weights(row)` and `operands(sequence)` each give four floats.
  template <typename Weights, typename Operands>
  void Add(Weights weights, Operands operands) {
    Pack<float, 4> values[kSlots];
#pragma unroll
    for (int slot = 0; slot < kSlots; ++slot) values[slot] = operands(slot ^ FirstSequence());
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      const Pack<float, 4> own = weights(row);
#pragma unroll
      for (int i = 0; i < 4 * kSlots; ++i) {
        float& sum = sums_[i % kSlots][row];
        sum = fmaf(own[i / kSlots], values[i % kSlots][i / kSlots], sum);
      }
    }
  }

  // Adds up the four lanes that share these rows. Each keeps the sequences that an `mma` would
  // leave it, and sends the others.
  void AddOverLanes() {
    ForEach<0, 2>([&]<int n> {
      constexpr int kReach = 2 >> n, kOwnSlots = IntMin(kReach * kLaneSequences, kSlots);
#pragma unroll
      for (int i = 0; i < kOwnSlots * kRows; ++i) {
        const float sent = sums_[(i / kRows + kOwnSlots) % kSlots][i % kRows];
        sums_[i / kRows][i % kRows] += __shfl_xor_sync(~0u, sent, 8 * kReach);
      }
    });
  }

  // The total for the lane's sequence `n`. An idle sequence gets the total of another.
  float Total(int n, int row) const { return sums_[n % kSlots][row]; }

 private:
  // Each lane counts the sequences from its own, so that all lanes keep and send the same
  // registers.
  static unsigned FirstSequence() { return ColumnLane() * kLaneSequences % kSlots; }

  float sums_[kSlots][kRows] = {};
};

// Calls `function(sums)` with new sums for a group's sequences.
template <int kRows, typename Function>
void WithExactSums(int group, Function function) {
  if (group + 1 < kGroups) return function(ExactSums<kRows>{});
  function(ExactSums<kRows, kTiling.LastGroupSequences()>{});
}
