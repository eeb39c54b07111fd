// What the host and the recurrence kernels share.
#pragma once

#include <cudnn.h>

#include <cstdint>
#include <vector>

namespace jax_cudnn::fused {

constexpr int kThreads = 256;

enum Flag : uint8_t { kSkip = 1, kReset = 2 };

struct CellOptions {
  float clip_low, clip_high;  // infinite without clipping
  bool clip_nan;
  bool relu;
};

// One layer, for M sets of weights, T steps, B sequences, D directions, H units and G gates.
// Sequences are in the problem's dtype, states and biases in float32, and weights in 16 bits.
struct Arguments {
  int steps, batch, directions;
  bool starts_reversed;  // a lone direction is the reverse one
  CellOptions cell;
  const void* weights;        // forward [M, D, H, G, H]; backward, transposed, [M, D, H, H, G]
  const float* weight_scale;  // [M, D]: what the weights stand for, divided by what they hold
  const uint8_t* flags;       // [M, T, B, D]
  // [M, D, B, H]: the state that a pass starts from and ends with, or backward its gradient.
  const float *h_in, *c_in;
  float *h_out, *c_out;
  // The backward pass reads or writes the gradient of each of these three.
  void* from_input;  // [M, T, B, D, H, G]: the input's product
  float* bias;       // [M, D, H, G]; its gradient is by sequence, [M, D, B, H, G]
  void* y;           // [M, T, B, D, H]
  // What training keeps. Each may be null.
  void* activations;              // [M, T, B, D, H, G]
  void *previous_h, *previous_c;  // [M, T, B, D, H]
};

// The two kernels for one way of spreading a layer over a cluster.
struct Variant {
  struct Kernel {
    const void* function;
    size_t shared_bytes;
  };
  int hidden, blocks, sequences;
  float step_microseconds;  // of both passes on an H100, estimated
  Kernel forward, backward;
};

// Each is compiled in a file of its own, so that they build in parallel.
std::vector<Variant> LstmVariants(cudnnDataType_t dtype);
std::vector<Variant> GruVariants(cudnnDataType_t dtype);
std::vector<Variant> PlainVariants(cudnnDataType_t dtype);

}  // namespace jax_cudnn::fused
