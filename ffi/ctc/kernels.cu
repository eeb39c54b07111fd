#include <math_constants.h>

#include <algorithm>

#include "common/error.h"
#include "ctc/kernels.h"

namespace jax_cudnn::ctc {
namespace {

constexpr int kPackThreads = 256, kMaxThreads = 1024;
constexpr int kSpareRows = 3;
constexpr float kMinSafeLogProbability = -60;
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
  for (int i = threadIdx.x; i < blockIdx.x; i += blockDim.x)
    earlier += Sequence::LabelCount(batch, i);
  if (earlier) atomicAdd(&start, earlier);
  __syncthreads();
  for (int n = threadIdx.x; n < sequence.labels; n += blockDim.x)
    packed.labels[start + n] = sequence.Label(n);
  if (threadIdx.x == 0) {
    packed.label_counts[blockIdx.x] = sequence.labels;
    packed.frame_counts[blockIdx.x] = sequence.frames;
  }
}

// Only the largest term needs float64's digits: the others add less than 1.1 to it.
__device__ double LogSum(double a, double b, double c) {
  const double high = fmax(a, b), top = fmax(high, c);
  if (top == -CUDART_INF || isnan(a + b + c)) return a + b + c;
  return top + log1pf(expf(fmin(a, b) - top) + expf(fmin(high, c) - top));
}

__device__ bool NeedsRescue(const Sequence& sequence) {
  const Batch& batch = sequence.batch;
  bool is_unsafe = sequence.labels == 0 || !(batch.loss[blockIdx.x] <= kLargestSafeLoss);
  for (int i = threadIdx.x; i < sequence.frames * batch.classes; i += blockDim.x) {
    const int64_t offset = sequence.Offset(i / batch.classes) + i % batch.classes;
    is_unsafe |= !(batch.log_probabilities[offset] >= kMinSafeLogProbability);
  }
  return __syncthreads_or(is_unsafe);
}

// Each class's gradient is its probability, less the shares of its states. A warp takes a frame.
// Shares are summed in a fixed order, along a list of the labels of each class.
__device__ void WriteGradient(const Sequence& sequence, const double* shares, int64_t width,
                              int* lists) {
  const Batch& batch = sequence.batch;
  int *const first = lists, *const next = lists + batch.classes;
  for (int k = 1 + threadIdx.x; k < batch.classes; k += blockDim.x) {
    int later = -1;
    for (int n = sequence.labels - 1; n >= 0; --n) {
      if (sequence.Label(n) == k) next[n] = later, later = n;
    }
    first[k] = later;
  }
  __syncthreads();
  const int lane = threadIdx.x % 32;
  for (int t = threadIdx.x / 32; t < sequence.frames; t += blockDim.x / 32) {
    const double* row = shares + t * width;
    double blanks = 0;
    for (int n = lane; n <= sequence.labels; n += 32) blanks += row[2 * n];
    for (int apart = 16; apart; apart /= 2) blanks += __shfl_xor_sync(~0u, blanks, apart);
    for (int k = lane; k < batch.classes; k += 32) {
      double share = k ? 0 : blanks;
      for (int n = k ? first[k] : -1; n >= 0; n = next[n]) share += row[2 * n + 1];
      const int64_t offset = sequence.Offset(t) + k;
      batch.gradient[offset] = expf(batch.log_probabilities[offset]) - share;
    }
  }
}

__global__ void __launch_bounds__(kMaxThreads)
    RescueKernel(const __grid_constant__ Batch batch, bool takes_all, double* workspace) {
  const Sequence sequence(batch);
  if (!takes_all && !NeedsRescue(sequence)) return;
  const int states = sequence.states, last = sequence.frames - 1;
  const int64_t width = 2 * batch.max_labels + 1;
  double* const rows = workspace + blockIdx.x * (batch.frames + int64_t{kSpareRows}) * width;
  const auto at = [&](int64_t row, int state) -> double& { return rows[row * width + state]; };
  const auto read = [&](int64_t row, int state, bool exists) {
    return exists ? at(row, state) : -CUDART_INF;
  };

  // Row t: the paths up to and including frame t, by the state that they end in.
  for (int t = 0; t <= last; ++t) {
    for (int s = threadIdx.x; s < states; s += blockDim.x) {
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
    for (int s = threadIdx.x; s < states; s += blockDim.x) {
      const double after = t == last ? (s >= states - 2 ? 0 : -CUDART_INF)
                                     : LogSum(at(later, s), read(later, s + 1, s + 1 < states),
                                              read(later, s + 2, sequence.Jumps(s + 2)));
      at(now, s) = after + sequence.Emission(t, s);
      at(t, s) = expf(at(t, s) + after - total);
    }
    __syncthreads();
  }
  WriteGradient(sequence, rows, width, reinterpret_cast<int*>(&at(batch.frames + int64_t{2}, 0)));
}

template <typename... Rest>
void Launch(void (*kernel)(Batch, Rest...), int threads, cudaStream_t stream, Batch batch,
            Rest... rest) {
  void* arguments[] = {&batch, &rest...};
  JC_CHECK(cudaLaunchKernel(kernel, batch.size, threads, arguments, 0, stream));
}

}  // namespace

void Pack(const Batch& batch, const Packed& packed, cudaStream_t stream) {
  Launch(PackKernel, kPackThreads, stream, batch, packed);
}

void Rescue(const Batch& batch, bool takes_all, double* workspace, cudaStream_t stream) {
  // A thread for each state, and more to share out a long sequence's frames.
  const int threads = std::max(2 * batch.max_labels + 1, std::min(batch.frames, 256));
  Launch(RescueKernel, std::min((threads - 1) / 32 + 1, kMaxThreads / 32) * 32, stream, batch,
         takes_all, workspace);
}

size_t RescueWorkspaceBytes(const Batch& batch) {
  return sizeof(double) * batch.size * (batch.frames + size_t{kSpareRows}) *
         (2 * batch.max_labels + 1);
}

void LoadKernels() {
  cudaFuncAttributes attributes;
  JC_CHECK(cudaFuncGetAttributes(&attributes, PackKernel));
  JC_CHECK(cudaFuncGetAttributes(&attributes, RescueKernel));
}

}  // namespace jax_cudnn::ctc
