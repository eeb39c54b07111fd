// Our own kernels around cuDNN's CTC.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

namespace jax_cudnn::ctc {

// Class 0 is the blank. Counts and labels are clamped to their ranges wherever they are read.
struct Batch {
  int frames, size, classes, max_labels;
  const float* log_probabilities;          // [frames, size, classes], normalised
  const int* labels;                       // [size, max_labels]
  const int *label_counts, *frame_counts;  // [size]
  float* loss;                             // [size]
  float* gradient;                         // like `log_probabilities`, of the logits behind them
};

// The labels and counts as cuDNN wants them.
struct Packed {
  int* labels;  // one sequence's after another's
  int *label_counts, *frame_counts;
};

void Pack(const Batch& batch, const Packed& packed, cudaStream_t stream);

// cuDNN takes the softmax in float32, so a probability below e^-87 becomes 0; its gradient loses
// digits as the loss grows; and it gives no loss for no labels. This redoes those sequences in
// float64 logarithms, and returns at once for all others. With `takes_all` it needs no cuDNN.
void Rescue(const Batch& batch, bool takes_all, double* workspace, cudaStream_t stream);
size_t RescueWorkspaceBytes(const Batch& batch);

// Loads the kernels, which their first launches would otherwise do.
void LoadKernels();

}  // namespace jax_cudnn::ctc
