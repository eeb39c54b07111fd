#include "common/error.h"

#include <string_view>

namespace jax_cudnn {
namespace {

std::string_view FunctionName(std::string_view expression) {
  return expression.substr(0, expression.find('('));
}

}  // namespace

void Check(cudaError_t status, const char* expression) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // clears it, or the next caller to ask would take it for its own
  const auto message = Concat(FunctionName(expression), " failed: ", cudaGetErrorString(status));
  if (status == cudaErrorMemoryAllocation) throw OutOfMemory(message);
  throw LibraryError(message);
}

void Check(cudnnStatus_t status, const char* expression) {
  if (status == CUDNN_STATUS_SUCCESS) return;
  char detail[1024] = "";
  cudnnGetLastErrorString(detail, sizeof detail);
  cudaGetLastError();
  throw LibraryError(Concat(FunctionName(expression), " failed: ", cudnnGetErrorString(status),
                            *detail ? ": " : "", detail));
}

}  // namespace jax_cudnn
