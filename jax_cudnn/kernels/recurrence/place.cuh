// Maps blocks and threads to sequences and units. The generated source must first define `Cell`,
// `kLayer`, `kTiling`, `Element`, and `Input`, which is the type of the input's matmul.
#pragma once

#include "recurrence/scale.cuh"

constexpr int kHidden = kLayer.hidden, kDirections = kLayer.directions;
constexpr int kMatmuls = kLayer.matmul_count;
constexpr int kBlocks = kTiling.blocks, kBlockUnits = kTiling.block_units;
constexpr int kGroups = kTiling.Groups(), kGroupSize = kTiling.GroupSize();
constexpr int kSequences = kTiling.sequences, kUnits = kTiling.ThreadUnits();
constexpr int kSequenceLanes = kTiling.SequenceLanes();
constexpr bool kHasIdleUnits = kHidden < kTiling.Units();

inline unsigned BlockInTeam() { return blockIdx.x % kBlocks; }
inline int Team(const Arguments& arguments) { return arguments.first_team + blockIdx.x / kBlocks; }
inline int TeamsPerNetwork(const Arguments& arguments) {
  return (arguments.batch - 1) / kSequences + 1;
}
// This team's index in [M, D].
inline int64_t Network(const Arguments& arguments) {
  return Team(arguments) / TeamsPerNetwork(arguments);
}

// A cell thread's place in the work. A thread beyond the last unit or sequence must neither load
// nor store.
struct Place {
  // The backward pass walks the steps from last to first.
  explicit Place(const Arguments& arguments) {
    const int64_t network = Network(arguments), batch = arguments.batch;
    const int64_t member = network / kDirections;
    const int direction = network % kDirections;
    const bool descends = (direction == 1 || kLayer.starts_reversed) != kLayer.is_backward;
    const int64_t time = member * arguments.steps + (descends ? arguments.steps - 1 : 0);
    const int64_t first =
        int64_t{Team(arguments) % TeamsPerNetwork(arguments)} * kSequences + sequence;
    first_row = (time * batch + first) * kDirections + direction;
    step_rows = (descends ? -batch : batch) * kDirections;
    state_row = network * batch + first;
    sequences_left = kSequences >= kGroupSize || sequence < kSequences ? batch - first : 0;
  }

  bool HasUnits() const { return !kHasIdleUnits || unit < kHidden; }
  bool HasSequence(int group) const { return group * kGroupSize < sequences_left; }
  bool InBounds(int group) const { return HasUnits() && HasSequence(group); }

  // This thread's units in one plane of an array shaped [M, D, B, planes, H].
  template <typename T>
  T* InStates(T* array, int group, int planes = 1, int plane = 0) const {
    return array + ((state_row + group * kGroupSize) * planes + plane) * kHidden + unit;
  }

  // The largest of the non-negative values of the lanes that share a sequence.
  float MaxOverSequence(float value) const {
    if constexpr (kSequenceLanes == 32) return MaxOverWarp(value);
    const bool is_odd = sequence % 2;
    const float even = MaxOverWarp(is_odd ? 0 : value), odd = MaxOverWarp(is_odd ? value : 0);
    return is_odd ? odd : even;
  }

  const unsigned sequence = kGroupSize == 1 ? 0 : threadIdx.x / kSequenceLanes;  // in its group
  const unsigned lane = threadIdx.x % kSequenceLanes;                            // in its sequence
  const unsigned block_unit = lane * kUnits;
  const int unit = BlockInTeam() * kBlockUnits + block_unit;
  int64_t first_row, step_rows;  // in [M, T, B, D], for the first group
  int64_t state_row;             // in [M, D, B]
  int sequences_left;
};
