// What a generic scan's kernel is compiled for. Its source defines `kForm`.
#pragma once

struct Form {
  int group_axes;
  int sequences, threads;  // of a block
  int arrays;              // the operands and the results
  int stages;              // the steps whose inputs are in shared memory or on their way
  int stage_bytes;         // for each sequence
  bool is_reversed;

  constexpr int AllThreads() const { return threads; }
};
