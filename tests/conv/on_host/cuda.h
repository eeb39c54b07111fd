// What the depthwise kernels use of CUDA, on threads of the CPU. Blocks run one after another.
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

// The kernels declare these for themselves.
#define int64_t kernel_int64_t
#define uint64_t kernel_uint64_t

#define __global__
#define __grid_constant__
#define __launch_bounds__(...)
#define __shared__ static

struct Index {
  unsigned x;
};
thread_local Index threadIdx, blockIdx;
Index gridDim;
pthread_barrier_t barrier;

void __syncthreads() { pthread_barrier_wait(&barrier); }

template <auto kKernel, typename Given>
void Launch(unsigned blocks, long threads, const Given& given) {
  static const Given arguments = given;
  const auto run = [](void* index) -> void* {
    threadIdx.x = long(index);
    for (; blockIdx.x < gridDim.x; ++blockIdx.x) kKernel(arguments), __syncthreads();
    return nullptr;
  };
  gridDim.x = blocks;
  pthread_barrier_init(&barrier, nullptr, threads);
  pthread_t all[1024];
  for (long n = 0; n < threads; ++n)
    if (pthread_create(all + n, nullptr, run, (void*)n)) abort();
  for (long n = 0; n < threads; ++n) pthread_join(all[n], nullptr);
}
