// A problem's kernels, compiled for its device.
#pragma once

#include <optional>

#include "depthwise/problem.h"
#include "jit/kernel.h"

namespace jax_cudnn::depthwise {

class Plan {
 public:
  // For the current device. `stream` is waited for if a kernel has to be loaded.
  Plan(const Problem& problem, cudaStream_t stream);

  // For dw, `arguments.shares` has room for `most_shares`.
  void Launch(const Arguments& arguments, void* dw, int64_t most_shares, cudaStream_t stream) const;

 private:
  Form form_;
  jit::Kernel kernel_;
  std::optional<jit::Kernel> total_;
  int64_t most_crews_;
};

}  // namespace jax_cudnn::depthwise
