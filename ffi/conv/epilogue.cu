#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <algorithm>

#include "common/error.h"
#include "conv/epilogue.h"

namespace jax_cudnn::conv {
namespace {

constexpr int kThreads = 256;

template <typename T>
__global__ void EpilogueKernel(Epilogue epilogue) {
  T* y = static_cast<T*>(epilogue.y);
  const int64_t first = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  const int64_t stride = int64_t{gridDim.x} * kThreads, channel_stride = stride % epilogue.channels;
  for (int64_t i = first, channel = first % epilogue.channels; i < epilogue.size; i += stride) {
    float sum = y[i];
    if (epilogue.residual) sum += float(static_cast<const T*>(epilogue.residual)[i]);
    if (epilogue.bias) sum += float(static_cast<const T*>(epilogue.bias)[channel]);
    y[i] = sum;
    channel += channel_stride;
    if (channel >= epilogue.channels) channel -= epilogue.channels;
  }
}

}  // namespace

void Run(const Epilogue& epilogue, cudnnDataType_t dtype, cudaStream_t stream) {
  const auto kernel = dtype == CUDNN_DATA_HALF       ? EpilogueKernel<__half>
                      : dtype == CUDNN_DATA_BFLOAT16 ? EpilogueKernel<__nv_bfloat16>
                                                     : EpilogueKernel<float>;
  const int blocks = int(std::min<int64_t>((epilogue.size + kThreads - 1) / kThreads, 4096));
  void* arguments[] = {const_cast<Epilogue*>(&epilogue)};
  JC_CHECK(cudaLaunchKernel(kernel, blocks, kThreads, arguments, 0, stream));
}

}  // namespace jax_cudnn::conv
