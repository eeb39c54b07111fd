#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <algorithm>
#include <cub/block/block_reduce.cuh>

#include "common/error.h"
#include "conv/probe.h"

namespace jax_cudnn::conv {
namespace {

constexpr int kAxes = Probe::kAxes, kThreads = 256;
constexpr float kMagnitude = 0.25f;  // of each operand, which keeps long sums inside float16
// The error is relative to a sum plus its typical size. bfloat16's rounding uses a quarter at most.
constexpr float kTolerance = 1.f / 64;
constexpr int64_t kProductBudget = int64_t{1} << 28, kMinSamples = 64, kMaxSamples = 1 << 16;

struct Index {
  int64_t at[kAxes];
  __host__ __device__ int64_t& operator[](int axis) { return at[axis]; }
  __host__ __device__ int64_t operator[](int axis) const { return at[axis]; }
};

__host__ __device__ int64_t Count(const int64_t* sizes) {
  return sizes[0] * sizes[1] * sizes[2] * sizes[3] * sizes[4];
}

__device__ Index Unravel(int64_t position, const int64_t* sizes) {
  Index index;
  for (int axis = kAxes - 1; axis >= 0; --axis) {
    index[axis] = position % sizes[axis];
    position /= sizes[axis];
  }
  return index;
}

__device__ int64_t Offset(const Probe::Tensor& tensor, const Index& index) {
  int64_t offset = 0;
  for (int axis = 0; axis < kAxes; ++axis) offset += index[axis] * tensor.strides[axis];
  return offset;
}

__device__ uint64_t Scramble(uint64_t value) {
  for (int round = 0; round < 3; ++round) value = (value ^ value >> 31) * 0x9e3779b97f4a7c15;
  return value;
}

__device__ int Sign(Probe::Role role, int64_t offset) {
  return Scramble(8 * offset + role + 1) >> 63 ? -1 : 1;
}

__host__ __device__ const Probe::Tensor& Result(const Probe& probe) {
  if (probe.pass == Pass::kForward) return probe.y;
  return probe.pass == Pass::kBackwardData ? probe.x : probe.w;
}

__host__ __device__ int64_t OutputsPerGroup(const Probe& probe) {
  return probe.w.sizes[0] / (probe.x.sizes[1] / probe.w.sizes[1]);
}

// The sizes of the axes that one element of the result is summed over.
__host__ __device__ Index SummedSizes(const Probe& probe) {
  const int64_t *w = probe.w.sizes, *y = probe.y.sizes;
  if (probe.pass == Pass::kForward) return {1, w[1], w[2], w[3], w[4]};
  if (probe.pass == Pass::kBackwardData) return {OutputsPerGroup(probe), 1, w[2], w[3], w[4]};
  return {y[0], 1, y[2], y[3], y[4]};
}

// The sign of one product in the sum for `element`, or 0 where there is none.
__device__ int Term(const Probe& probe, const Index& element, const Index& summed) {
  const int64_t inputs = probe.w.sizes[1], outputs = OutputsPerGroup(probe);
  Index w = summed, y = element;
  if (probe.pass == Pass::kForward) {
    w[0] = y[1];
  } else if (probe.pass == Pass::kBackwardData) {
    y[1] = w[0] += element[1] / inputs * outputs;
    w[1] = element[1] % inputs;
    for (int i = 2; i < kAxes; ++i) {
      const int64_t start = element[i] + probe.pad_before[i] - w[i] * probe.dilation[i];
      y[i] = start / probe.stride[i];
      if (start < 0 || start % probe.stride[i] || y[i] >= probe.y.sizes[i]) return 0;
    }
  } else {
    w = element, y = summed;
    y[1] = w[0];
  }
  Index x{y[0], w[0] / outputs * inputs + w[1]};
  for (int i = 2; i < kAxes; ++i) {
    x[i] = y[i] * probe.stride[i] + w[i] * probe.dilation[i] - probe.pad_before[i];
    if (x[i] < 0 || x[i] >= probe.x.sizes[i]) return 0;
  }
  return (probe.pass == Pass::kBackwardData ? 1 : Sign(Probe::kX, Offset(probe.x, x))) *
         (probe.pass == Pass::kBackwardWeights ? 1 : Sign(Probe::kW, Offset(probe.w, w))) *
         (probe.pass == Pass::kForward ? 1 : Sign(Probe::kY, Offset(probe.y, y)));
}

__device__ bool IsNear(const Probe& probe, const Index& element, int64_t signs, float actual) {
  const float sum = signs * kMagnitude * kMagnitude;
  const float typical = sqrtf(Count(SummedSizes(probe).at)) * kMagnitude * kMagnitude;
  float expected = sum;
  if (probe.bias) expected += kMagnitude * Sign(Probe::kBias, element[1]);
  if (probe.residual) expected += kMagnitude * Sign(Probe::kResidual, Offset(probe.y, element));
  return fabsf(actual - expected) <= kTolerance * (fabsf(sum) + typical);
}

template <typename T>
__global__ void FillKernel(Probe::Role role, T* data, int64_t count) {
  const int64_t first = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  for (int64_t i = first; i < count; i += int64_t{gridDim.x} * kThreads) {
    data[i] = kMagnitude * Sign(role, i);
  }
}

// Each block checks one element, at a random place in its own stretch of the result.
template <typename T>
__global__ void CheckKernel(const __grid_constant__ Probe probe, const T* result, bool* is_wrong) {
  const Probe::Tensor& tensor = Result(probe);
  const int64_t count = Count(tensor.sizes), start = count * blockIdx.x / gridDim.x;
  const int64_t stretch = count * (blockIdx.x + 1) / gridDim.x - start;
  const Index element = Unravel(start + Scramble(start) % stretch, tensor.sizes);
  const Index sizes = SummedSizes(probe);
  int64_t signs = 0;
  for (int64_t n = threadIdx.x; n < Count(sizes.at); n += kThreads) {
    signs += Term(probe, element, Unravel(n, sizes.at));
  }
  signs = cub::BlockReduce<int64_t, kThreads>().Sum(signs);
  if (threadIdx.x == 0 && !IsNear(probe, element, signs, result[Offset(tensor, element)])) {
    *is_wrong = true;
  }
}

// Calls `function` with a value of the C++ type for `dtype`.
template <typename Function>
void WithType(cudnnDataType_t dtype, Function function) {
  if (dtype == CUDNN_DATA_HALF) return function(__half());
  if (dtype == CUDNN_DATA_BFLOAT16) return function(__nv_bfloat16());
  return dtype == CUDNN_DATA_DOUBLE ? function(double()) : function(float());
}

}  // namespace

void FillOperand(const Probe& probe, Probe::Role role, void* data, int64_t count,
                 cudaStream_t stream) {
  const int blocks = int(std::min<int64_t>((count + kThreads - 1) / kThreads, 4096));
  void* arguments[] = {&role, &data, &count};
  WithType(probe.dtype, [&]<typename T>(T) {
    JC_CHECK(cudaLaunchKernel(FillKernel<T>, blocks, kThreads, arguments, 0, stream));
  });
}

void CheckResult(const Probe& probe, const void* result, bool* is_wrong, cudaStream_t stream) {
  const int64_t affordable =
      std::clamp(kProductBudget / Count(SummedSizes(probe).at), kMinSamples, kMaxSamples);
  const int blocks = int(std::min(affordable, Count(Result(probe).sizes)));
  void* arguments[] = {const_cast<Probe*>(&probe), &result, &is_wrong};
  WithType(probe.dtype, [&]<typename T>(T) {
    JC_CHECK(cudaLaunchKernel(CheckKernel<T>, blocks, kThreads, arguments, 0, stream));
  });
}

}  // namespace jax_cudnn::conv
