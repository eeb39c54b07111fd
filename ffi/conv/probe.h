// A convolution whose answer is known: its operands are signs that follow from their offsets.
#pragma once

#include <cuda_runtime_api.h>
#include <cudnn.h>

#include <cstdint>

#include "conv/pass.h"

namespace jax_cudnn::conv {

struct Probe {
  enum Role { kX, kW, kY, kBias, kResidual };
  static constexpr int kAxes = 5;  // [batch or out, channels, depth, height, width]

  struct Tensor {
    int64_t sizes[kAxes], strides[kAxes];
  };

  Pass pass;
  cudnnDataType_t dtype;
  Tensor x, w, y;
  int64_t stride[kAxes], dilation[kAxes], pad_before[kAxes];  // from the third axis on
  bool bias, residual;
};

void FillOperand(const Probe& probe, Probe::Role role, void* data, int64_t count,
                 cudaStream_t stream);

// Sets `*is_wrong`, on the device, if a sample of `result` differs from the answer.
void CheckResult(const Probe& probe, const void* result, bool* is_wrong, cudaStream_t stream);

}  // namespace jax_cudnn::conv
