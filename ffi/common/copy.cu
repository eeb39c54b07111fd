#include "common/copy.h"
#include "common/error.h"

namespace jax_cudnn {
namespace {

constexpr int kThreads = 256, kUnroll = 4;
constexpr size_t kBytesPerBlock = kThreads * kUnroll * sizeof(uint4);

__host__ __device__ size_t BlocksFor(const Copies::Copy& copy) {
  return (copy.bytes + kBytesPerBlock - 1) / kBytesPerBlock;
}

__global__ void CopyKernel(const __grid_constant__ Copies copies) {
  if (copies.new_tag && blockIdx.x == 0 && threadIdx.x == 0) *copies.new_tag = copies.known_tag;
  size_t block = blockIdx.x;
  int index = 0;
  while (block >= BlocksFor(copies.list[index])) block -= BlocksFor(copies.list[index++]);
  const Copies::Copy& copy = copies.list[index];
  if (copy.tag && *copy.tag == copies.known_tag) return;

  char* to = static_cast<char*>(copy.to) + block * kBytesPerBlock;
  const char* from = static_cast<const char*>(copy.from) + block * kBytesPerBlock;
  const size_t bytes = min(kBytesPerBlock, copy.bytes - block * kBytesPerBlock);
  const bool is_aligned = (uintptr_t(to) | uintptr_t(from)) % sizeof(uint4) == 0;
  const size_t vectors = is_aligned ? bytes / sizeof(uint4) : 0;
  uint4 values[kUnroll];
  for (int n = 0, i = threadIdx.x; n < kUnroll; ++n, i += kThreads) {
    if (i < vectors) values[n] = reinterpret_cast<const uint4*>(from)[i];
  }
  for (int n = 0, i = threadIdx.x; n < kUnroll; ++n, i += kThreads) {
    if (i < vectors) reinterpret_cast<uint4*>(to)[i] = values[n];
  }
  for (size_t i = vectors * sizeof(uint4) + threadIdx.x; i < bytes; i += kThreads) to[i] = from[i];
}

}  // namespace

void Copies::LoadKernel() {
  cudaFuncAttributes attributes;
  JC_CHECK(cudaFuncGetAttributes(&attributes, CopyKernel));
}

void Copies::Launch(cudaStream_t stream) const {
  size_t blocks = 0;
  for (int i = 0; i < count; ++i) blocks += BlocksFor(list[i]);
  if (blocks == 0) return;
  void* arguments[] = {const_cast<Copies*>(this)};
  JC_CHECK(cudaLaunchKernel(CopyKernel, Narrow(blocks, "a copy"), kThreads, arguments, 0, stream));
}

}  // namespace jax_cudnn
