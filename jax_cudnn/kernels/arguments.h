// What the host tells a recurrence kernel: a `Layer` when it compiles, and `Arguments` at launch.
#pragma once

namespace jax_cudnn::fused {

// The most units that one thread moves at once. A hidden size must be a multiple of it.
constexpr int kUnitAlignment = 4;
constexpr int kMostStates = 6;

enum Flag { kSkip = 1, kReset = 2 };

struct Layer {
  int hidden, directions;
  bool starts_reversed;  // a lone direction is the reverse one
  bool has_skips, has_resets;
  bool is_training;
};

// For M sets of weights, T steps, B sequences, D directions and H units. States and biases are in
// float32, and the rest in the layer's element type. Arrays that a pass doesn't use are null.
struct Arguments {
  int steps, batch;
  const void* weights;  // [M, D, recurrent gates, H, H]
  const void* flags;    // [M, T, B, D], a byte each
  // [M, D, B, H]: the states that a pass starts from and ends with, or backward their gradients.
  const float* first_states[kMostStates];
  float* last_states[kMostStates];
  // The backward pass reads or writes the gradient of each of these four.
  void* from_input;  // [M, T, B, D, input gates, H]: the input's product
  void* from_state;  // the same for the state's, if its gradient differs
  float* biases;     // [M, D, sums, H]; its gradient is in parts, [M, D, B, sums, H]
  void* y;           // [M, T, B, D, H]
  // What training keeps of each step.
  void* sums;                     // [M, T, B, D, sums, H]
  void* old_states[kMostStates];  // [M, T, B, D, H]; backward, only those that the cell reads
};

}  // namespace jax_cudnn::fused
