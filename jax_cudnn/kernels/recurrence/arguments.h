// What the host tells a recurrence kernel: a `Layer` when it compiles, and `Arguments` at launch.
#pragma once

namespace jax_cudnn::recurrence {

// A thread loads or stores up to this many units at once, so every width must be a multiple of it.
constexpr int kUnitAlignment = 4;
constexpr int kMaxStates = 6, kMaxMatmuls = 4, kMaxArrays = 8;

enum Flag { kSkip = 1, kReset = 2 };

// The shape of a matmul's operand or result for one sequence: a few planes, each of which has the
// layer's first `units`.
struct Side {
  int planes, units;
};

struct MatmulShape {
  int gates, operand_units, result_units;
};

enum class Type { kFloat32, kFloat16, kBFloat16 };

// An array with a row of `planes` times H values for each step of each sequence.
struct Array {
  Type type;
  int planes;
  bool is_shared;   // All of a member's sequences have the same row.
  bool is_present;  // An absent one is neither read nor written, but its planes keep their numbers.
};

// What a list of arrays holds. The backward pass has the gradients of the inputs and outputs.
enum Role { kInputs, kOutputs, kSums, kOldStates, kMatmulGradients, kScalarGradients, kRoles };

struct Arrays {
  int count;
  Array arrays[kMaxArrays];

  constexpr int PlanesBefore(int k) const {
    return k == 0 ? 0 : PlanesBefore(k - 1) + arrays[k - 1].planes;
  }
  constexpr int PresentPlanes() const {
    int planes = 0;
    for (int k = 0; k < count; ++k) planes += arrays[k].is_present ? arrays[k].planes : 0;
    return planes;
  }
};

// How far a kernel of a chain has got. Its rows are numbered by step, and then by sequence. Count n
// is `full` once it has written the `rows` from `n * rows` on.
struct Progress {
  unsigned* counts;
  int rows;
  unsigned full;
};

// An input that a forward pass multiplies itself, in the place of the list of inputs.
struct FeedShape {
  int inputs, value_bytes;

  constexpr int Runs() const { return (inputs * value_bytes + 63) / 64; }  // of 64 bytes each
  constexpr bool IsExact() const { return value_bytes == 4 && inputs < 16; }
};

struct Layer {
  int hidden, directions;
  bool starts_reversed;  // a lone direction is the reverse one
  bool has_skips, has_resets;
  bool is_training, is_backward;
  bool is_exact;                   // whether its matmuls keep all of float32's digits
  int reductions, reduction_size;  // how many stages, and the most operands of any
  int matmul_count;
  MatmulShape matmuls[kMaxMatmuls];
  // Rows lie in memory as [M, B / inner_batch, T, inner_batch, D], so 1 is batch first. With 0 they
  // lie as [M, T, B, D], whatever the batch.
  int inner_batch;
  Arrays lists[kRoles];
  bool is_chained;  // whether it runs beside the kernels before and after it
  FeedShape feed;

  constexpr bool HasStages() const { return matmul_count + reductions > 0; }

  // The backward pass multiplies by the same matrices, transposed.
  constexpr Side Operands(int k) const { return is_backward ? Gates(k) : Source(k); }
  constexpr Side Results(int k) const { return is_backward ? Source(k) : Gates(k); }

  constexpr Side Source(int k) const { return {1, matmuls[k].operand_units}; }
  constexpr Side Gates(int k) const { return {matmuls[k].gates, matmuls[k].result_units}; }
};

// The shapes are for M sets of weights, T steps, B sequences, D directions and H units. Unused
// arrays are null.
struct Arguments {
  int steps, batch;
  int first_step, all_steps, teams;  // A stint has only some of the steps.
  int first_team;                    // of this launch
  void* mail;                        // a grid's mailboxes, which start with all bits set
  const void* weights[kMaxMatmuls];  // [M, D, gates, result units, operand units]
  const void* feed_weights;          // [M, D, gates, H, inputs]
  // [M, D, B, H]: the states that a pass starts from and ends with, or backward their gradients.
  const float* first_states[kMaxStates];
  float* last_states[kMaxStates];
  float* biases;           // [M, D, sums, H]; backward their gradient, as [M, D, B, sums, H]
  const float* constants;  // [M, D, B, constants, H]
  float* dconstants;
  // The rest have a row for each step of each sequence.
  const void* feed_rows;  // which the directions share
  const void* flags;      // a byte
  const float* scalars;   // one value for each
  float* totals;          // one value for each, which the forward pass saves for the backward pass
  void* lists[kRoles][kMaxArrays];
  Progress before, own;  // The ends of a chain have only one of these.
};

}  // namespace jax_cudnn::recurrence
