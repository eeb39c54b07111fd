#pragma once

#include <cuda_runtime_api.h>
#include <cudnn.h>

#include <cstdint>

namespace jax_cudnn::conv {

// The bias and the residual as a pass of their own, for when cuDNN has no good fused engine.
struct Epilogue {
  void* y;               // channels last; updated in place
  const void* bias;      // or null
  const void* residual;  // or null
  int64_t size, channels;
};

void Run(const Epilogue& epilogue, cudnnDataType_t dtype, cudaStream_t stream);

}  // namespace jax_cudnn::conv
