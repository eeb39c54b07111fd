// How long a step should take. `python -m benchmarks --suites tilings` measures it.
#pragma once

#include "tiling.h"

namespace jax_cudnn::fused {

// With so many teams running at once.
float StepMicroseconds(const Layer& layer, const Tiling& tiling, int teams);

}  // namespace jax_cudnn::fused
