// cuDNN's errors, objects and dtypes.
#pragma once

#include <cudnn.h>

#include "common/error.h"
#include "common/owner.h"
#include "common/tensor.h"

namespace jax_cudnn {

using CudnnHandle = Owner<cudnnHandle_t, cudnnDestroy>;
using TensorDescriptor = Owner<cudnnTensorDescriptor_t, cudnnDestroyTensorDescriptor>;

void Check(cudnnStatus_t status, const char* expression);

// These two throw unless `dtype` is one of the four floating types.
cudnnDataType_t ToCudnn(DataType dtype);
cudnnDataType_t AccumulatorOf(DataType dtype);

// A row-major tensor of three axes.
TensorDescriptor DescribeTensor(DataType dtype, const Shape& shape);

}  // namespace jax_cudnn
