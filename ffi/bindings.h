// The parts of the Python module that other folders fill.
#pragma once

#include <nanobind/nanobind.h>

namespace jax_cudnn {

namespace fused {
void Expose(nanobind::module_ module);
}

namespace jit {
void Expose(nanobind::module_ module);
}

}  // namespace jax_cudnn
