// What a tiled scan's kernel is compiled for. Its source defines `kForm` and `Step`.
#pragma once

struct Form {
  int group_axes, units, row_size;
  int lanes;         // the threads that share a unit's row
  int threads;       // of a block, that step units
  int copiers;       // the block's further threads, which only help to move its tiles
  int run;           // the steps of a tile
  int segment_runs;  // the runs between two states that training keeps
  int stages;        // the tiles of an input that are in shared memory or on their way
  int ahead;         // how many steps early a thread reads its part of a tile
  int stage_bytes;
  bool is_reversed;

  constexpr int AllThreads() const { return threads + copiers; }
};

// One array of a list. Only those with an entry for each step have a tile in shared memory.
template <int kPlace, typename Type, bool kRow, bool kUnits = true, int kStart = 0, int kBytes = 0>
struct Array {
  using Stored = Type;
  static constexpr int kIndex = kPlace, kOffset = kStart, kPitch = kBytes;
  static constexpr bool kHasRow = kRow, kHasUnits = kUnits;
};

struct CausalForm {
  int channels, taps;
  int vector, threads;  // the channels of a thread, and the threads of a block
  bool is_backward, has_silu, has_resets;

  constexpr int AllThreads() const { return threads; }
};
