// How long a step should take. `python -m benchmarks --suites tilings` measures it.
#pragma once

#include "recurrence/tiling.h"

namespace jax_cudnn::recurrence {

float StepMicroseconds(const Layer& layer, const Tiling& tiling, int unit_registers);

}  // namespace jax_cudnn::recurrence
