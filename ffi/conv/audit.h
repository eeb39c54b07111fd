#pragma once

#include <functional>

#include "conv/problem.h"

namespace jax_cudnn::conv {

// Whether `launch` gets the wrong answer on operands of our own, as a few of cuDNN's engines do on
// a few problems. It overwrites the result in `at`, and waits for the device. Without memory for
// the operands it can't tell, and returns false.
bool IsProvenWrong(Call& call, const Problem& problem, Addresses at,
                   const std::function<void(const Addresses&)>& launch);

}  // namespace jax_cudnn::conv
