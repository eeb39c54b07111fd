// What the host tells a recurrence kernel: a `Layer` when it compiles, and `Arguments` at launch.
#pragma once

namespace jax_cudnn::recurrence {

// A thread loads or stores up to this many units at once, so every width must be a multiple of it.
constexpr int kUnitAlignment = 4;
constexpr int kMaxStates = 6, kMaxMatmuls = 4, kMaxOutputs = 8;

enum Flag { kSkip = 1, kReset = 2 };

// The shape of a matmul's operand or result for one sequence: a few planes, each of which has the
// layer's first `units`.
struct Side {
  int planes, units;
};

struct MatmulShape {
  int gates, operand_units, result_units;
};

struct Layer {
  int hidden, directions;
  bool starts_reversed;  // a lone direction is the reverse one
  bool has_skips, has_resets;
  bool is_training, is_backward, finds_dscalars;
  bool is_exact;                   // whether its matmuls keep all of float32's digits
  int reductions, reduction_size;  // how many stages, and the most operands of any
  int matmul_count;
  MatmulShape matmuls[kMaxMatmuls];

  constexpr bool HasStages() const { return matmul_count + reductions > 0; }

  // The backward pass multiplies by the same matrices, transposed.
  constexpr Side Operands(int k) const { return is_backward ? Gates(k) : Source(k); }
  constexpr Side Results(int k) const { return is_backward ? Source(k) : Gates(k); }

  constexpr Side Source(int k) const { return {1, matmuls[k].operand_units}; }
  constexpr Side Gates(int k) const { return {matmuls[k].gates, matmuls[k].result_units}; }
};

// What the forward pass saves of each step for the backward pass. `Arguments` names the axes.
struct Residuals {
  void* sums;                    // [M, T, B, D, sums, H]
  float* totals;                 // [M, T, B, D, totals]
  void* old_states[kMaxStates];  // [M, T, B, D, H]; only those that a gradient needs
};

// The shapes are for M sets of weights, T steps, B sequences, D directions and H units. An array
// that isn't declared as `float` has the layer's element type. Unused arrays are null.
struct Arguments {
  int steps, batch;
  int first_team;                    // of this launch
  void* mail;                        // a grid's mailboxes, which start with all bits set
  const void* weights[kMaxMatmuls];  // [M, D, gates, result units, operand units]
  const void* flags;                 // [M, T, B, D], a byte each
  // [M, D, B, H]: the states that a pass starts from and ends with, or backward their gradients.
  const float* first_states[kMaxStates];
  float* last_states[kMaxStates];
  // In the backward pass, these four point to the gradients of the arrays that they name.
  void* from_input;                  // [M, T, B, D, input gates, H]: the input's matmul
  void* from_matmul[kMaxMatmuls];    // the same for each of the cell's, if its gradient differs
  float* biases;                     // [M, D, sums, H]; its gradient is [M, D, B, sums, H]
  void* outputs[kMaxOutputs];        // [M, T, B, D, H]
  const float *scalars, *constants;  // [M, T, B, D, scalars] and [M, D, B, constants, H]
  void* dscalars;                    // [M, T, B, D, scalars, H]: each unit's share
  float* dconstants;
  Residuals residuals;
};

}  // namespace jax_cudnn::recurrence
