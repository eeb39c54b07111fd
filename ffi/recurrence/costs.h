// How long a step should take. `python -m benchmarks --suites tilings` measures it.
#pragma once

#include <cstdint>

#include "recurrence/bridge/layout.h"

namespace jax_cudnn::recurrence {

float StepMicroseconds(const Layer& layer, const Tiling& tiling, int unit_registers);
// How much more than a cluster a tiling loses by scaling float32 operands.
float ScalingSlowdown(const Tiling& tiling);

// What a chain adds to a step of this many units, over all sequences.
float ChainingMicroseconds(int64_t units);

constexpr float kStartMicroseconds = 6;  // of a pass, which must load its weights

// How long a bridge's tile keeps a block busy, and how long it takes from end to end.
float TileMicroseconds(const Bridge& bridge);
float TileLagMicroseconds(const Bridge& bridge);

// The same matmul as XLA runs it, on the whole GPU.
float LibraryMicroseconds(const Bridge& bridge, int64_t rows);
// What it would cost to leave a layer's feed to XLA, and to read the results.
float UnfedMicroseconds(const Layer& layer, int64_t rows);

}  // namespace jax_cudnn::recurrence
