// What a generic scan's kernel is compiled for. Its source defines `kForm`.
#pragma once

struct Form {
  int group_axes;
  int sequences, threads;  // of a block
  int arrays;              // the operands and the results
  int run;                 // the steps whose inputs are fetched together
  int step_bytes;          // of one sequence's inputs
  bool is_reversed;

  constexpr int AllThreads() const { return threads; }
};
