// How long a step should take. The numbers are fitted to `python -m benchmarks --suites tilings`.
#pragma once

#include "tiling.h"

namespace jax_cudnn::fused {

// With so many teams running at once.
float StepMicroseconds(const Layer& layer, const Tiling& tiling, int teams);

}  // namespace jax_cudnn::fused
