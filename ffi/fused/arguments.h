// What the host and the recurrence kernels share.
#pragma once

#include <cudnn.h>

#include <cstdint>
#include <vector>

namespace jax_cudnn::fused {

// A block's first warps step the cells and move the data. The others only multiply.
constexpr int kCellThreads = 128, kProductWarps = 8, kThreads = kCellThreads + 32 * kProductWarps;

// The most units that one thread moves at once. A hidden size must be a multiple of it.
constexpr int kUnitAlignment = 4;

enum Flag : uint8_t { kSkip = 1, kReset = 2 };

struct CellOptions {
  float clip_low, clip_high;
  bool clip_nan;
  bool relu;
};

// One layer, for M sets of weights, T steps, B sequences, D directions, G gates and H units.
// States and biases are in float32, and the rest in the problem's dtype.
struct Arguments {
  int steps, batch, directions, hidden;
  bool starts_reversed;  // a lone direction is the reverse one
  CellOptions cell;
  const void* weights;   // [M, D, G, H, H]
  const uint8_t* flags;  // [M, T, B, D]
  // [M, D, B, H]: the state that a pass starts from and ends with, or backward its gradient.
  const float *h_in, *c_in;
  float *h_out, *c_out;
  // The backward pass reads or writes the gradient of each of these four.
  void* from_input;  // [M, T, B, D, G, H]: the input's product
  void* from_state;  // the same for the state's, if its gradient differs; unused forward
  float* biases;     // [M, D, 2, G, H]; its gradient is in parts, [M, D, B, 2, G, H]
  void* y;           // [M, T, B, D, H]
  // What training keeps. Each may be null.
  void* sums;                     // [M, T, B, D, sums, H], from before the activations
  void *previous_h, *previous_c;  // [M, T, B, D, H]
};

// The two kernels for one way of spreading a layer over a cluster.
struct Variant {
  struct Kernel {
    const void* function;
    size_t shared_bytes;
    float step_microseconds;  // of a bfloat16 LSTM on an H100
  };
  int hidden, blocks, sequences;
  Kernel forward, backward;
};

// Each is compiled in a file of its own, so that they build in parallel.
std::vector<Variant> LstmVariants(cudnnDataType_t dtype);
std::vector<Variant> ClippedLstmVariants(cudnnDataType_t dtype);
std::vector<Variant> GruVariants(cudnnDataType_t dtype);
std::vector<Variant> PlainVariants(cudnnDataType_t dtype);

}  // namespace jax_cudnn::fused
