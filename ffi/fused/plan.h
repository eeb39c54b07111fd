// A problem's kernel, compiled for its device.
#pragma once

#include "fused/solver.h"
#include "jit/kernel.h"

namespace jax_cudnn::fused {

Limits LimitsOf(int ordinal);

std::string Source(const Problem& problem, const Tiling& tiling);

struct Plan {
  jit::Kernel kernel;
  jit::Grid grid;
};

// For the current device. `stream` is waited for if the kernel has to be loaded.
Plan PlanFor(const Problem& problem, cudaStream_t stream);

}  // namespace jax_cudnn::fused
