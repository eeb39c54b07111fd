#pragma once

#include "common/tuning.h"
#include "rnn/plan.h"

namespace jax_cudnn::rnn {

// Builds the plan that `tuning` asks for. Within a process, a device always gives the same
// algorithm for the same arguments: a backward pass must read the reserve as it was written.
Plan ChoosePlan(CudnnCall& call, const Problem& problem, const Tuning& tuning);

}  // namespace jax_cudnn::rnn
