#include <math_constants.h>

#include "common/error.h"
#include "ctc/kernels.h"

namespace jax_cudnn::ctc {
namespace {

constexpr int kThreads = 256;
constexpr float kLeastSafeLogProbability = -60;
constexpr float kLargestSafeLoss = 4096;  // up to here cuDNN's gradient is within about 0.003

__device__ int Clamp(int value, int low, int high) { return min(max(value, low), high); }

// One block's sequence. Its states are the labels with a blank before, between and after them.
struct Sequence {
  __device__ explicit Sequence(const Batch& batch)
      : batch(batch),
        labels(LabelCount(batch, blockIdx.x)),
        frames(Clamp(batch.frame_counts[blockIdx.x], 1, batch.frames)),
        states(2 * labels + 1) {}

  __device__ static int LabelCount(const Batch& batch, int index) {
    return Clamp(batch.label_counts[index], 0, batch.max_labels);
  }
  __device__ int Label(int n) const {
    return Clamp(batch.labels[int64_t{blockIdx.x} * batch.max_labels + n], 1, batch.classes - 1);
  }
  __device__ int ClassOf(int state) const { return state % 2 ? Label(state / 2) : 0; }
  __device__ int64_t Offset(int frame) const {
    return (int64_t{frame} * batch.size + blockIdx.x) * batch.classes;
  }
  __device__ double Emission(int frame, int state) const {
    return batch.log_probabilities[Offset(frame) + ClassOf(state)];
  }
  // Whether a path may jump to `state` over the blank before it.
  __device__ bool Jumps(int state) const {
    return state >= 2 && state < states && ClassOf(state) != ClassOf(state - 2);
  }

  const Batch& batch;
  const int labels, frames, states;
};

__global__ void PackKernel(const __grid_constant__ Batch batch, Packed packed) {
  __shared__ int start;
  const Sequence sequence(batch);
  if (threadIdx.x == 0) start = 0;
  __syncthreads();
  int earlier = 0;
  for (int i = threadIdx.x; i < blockIdx.x; i += kThreads)
    earlier += Sequence::LabelCount(batch, i);
  if (earlier) atomicAdd(&start, earlier);
  __syncthreads();
  for (int n = threadIdx.x; n < sequence.labels; n += kThreads)
    packed.labels[start + n] = sequence.Label(n);
  if (threadIdx.x == 0) {
    packed.label_counts[blockIdx.x] = sequence.labels;
    packed.frame_counts[blockIdx.x] = sequence.frames;
  }
}

__device__ double LogSum(double a, double b, double c) {
  const double top = fmax(a, fmax(b, c));
  return top == -CUDART_INF ? a + b + c : top + log(exp(a - top) + exp(b - top) + exp(c - top));
}

__device__ bool NeedsRescue(const Sequence& sequence) {
  const Batch& batch = sequence.batch;
  bool is_unsafe = sequence.labels == 0 || !(batch.loss[blockIdx.x] <= kLargestSafeLoss);
  for (int i = threadIdx.x; i < sequence.frames * batch.classes; i += kThreads) {
    const int64_t offset = sequence.Offset(i / batch.classes) + i % batch.classes;
    is_unsafe |= !(batch.log_probabilities[offset] >= kLeastSafeLogProbability);
  }
  return __syncthreads_or(is_unsafe);
}

__global__ void RescueKernel(const __grid_constant__ Batch batch, double* workspace) {
  const Sequence sequence(batch);
  if (!NeedsRescue(sequence)) return;
  const int states = sequence.states, last = sequence.frames - 1;
  const int64_t width = 2 * batch.max_labels + 1;
  double* const rows = workspace + blockIdx.x * (batch.frames + int64_t{2}) * width;
  const auto at = [&](int64_t row, int state) -> double& { return rows[row * width + state]; };
  const auto read = [&](int64_t row, int state, bool exists) {
    return exists ? at(row, state) : -CUDART_INF;
  };

  // Row t: the paths up to and including frame t, by the state that they end in.
  for (int t = 0; t <= last; ++t) {
    for (int s = threadIdx.x; s < states; s += kThreads) {
      const double before = t == 0 ? (s < 2 ? 0 : -CUDART_INF)
                                   : LogSum(at(t - 1, s), read(t - 1, s - 1, s >= 1),
                                            read(t - 1, s - 2, sequence.Jumps(s)));
      at(t, s) = before + sequence.Emission(t, s);
    }
    __syncthreads();
  }
  const double total =
      LogSum(at(last, states - 1), read(last, states - 2, states > 1), -CUDART_INF);
  if (threadIdx.x == 0) batch.loss[blockIdx.x] = -total;
  __syncthreads();

  // Two spare rows take turns to hold the paths from frame t on. Row t becomes each state's share.
  for (int t = last; t >= 0; --t) {
    const int64_t now = batch.frames + t % 2, later = batch.frames + (t + 1) % 2;
    for (int s = threadIdx.x; s < states; s += kThreads) {
      const double after = t == last ? (s >= states - 2 ? 0 : -CUDART_INF)
                                     : LogSum(at(later, s), read(later, s + 1, s + 1 < states),
                                              read(later, s + 2, sequence.Jumps(s + 2)));
      at(now, s) = after + sequence.Emission(t, s);
      at(t, s) = exp(at(t, s) + after - total);
    }
    __syncthreads();
  }
  // A thread takes a whole frame, so that shares of one class are summed in a fixed order.
  for (int t = threadIdx.x; t <= last; t += kThreads) {
    float* gradient = batch.gradient + sequence.Offset(t);
    for (int k = 0; k < batch.classes; ++k)
      gradient[k] = expf(batch.log_probabilities[sequence.Offset(t) + k]);
    for (int s = 0; s < states; ++s) gradient[sequence.ClassOf(s)] -= at(t, s);
  }
}

template <typename Second>
void Launch(void (*kernel)(Batch, Second), Batch batch, Second second, cudaStream_t stream) {
  void* arguments[] = {&batch, &second};
  JC_CHECK(cudaLaunchKernel(kernel, batch.size, kThreads, arguments, 0, stream));
}

}  // namespace

void Pack(const Batch& batch, const Packed& packed, cudaStream_t stream) {
  Launch(PackKernel, batch, packed, stream);
}

void Rescue(const Batch& batch, double* workspace, cudaStream_t stream) {
  Launch(RescueKernel, batch, workspace, stream);
}

size_t RescueWorkspaceBytes(const Batch& batch) {
  return sizeof(double) * batch.size * (batch.frames + size_t{2}) * (2 * batch.max_labels + 1);
}

}  // namespace jax_cudnn::ctc
