#include "common/error.h"

namespace jax_cudnn {

void Check(cudaError_t status, const char* expression) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // clears it, or the next caller to ask would take it for its own
  const auto message = Concat(FunctionName(expression), " failed: ", cudaGetErrorString(status));
  if (status == cudaErrorMemoryAllocation) throw OutOfMemory(message);
  throw LibraryError(message);
}

}  // namespace jax_cudnn
