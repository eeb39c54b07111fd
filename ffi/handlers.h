// Every handler. The Python kernel that calls each one documents its operands and results.
#pragma once

#include "common/call.h"

namespace jax_cudnn {

namespace rnn {
void Inference(Call& call);
void Forward(Call& call);
void Backward(Call& call);
}  // namespace rnn

namespace fused {
void Forward(Call& call);
void Backward(Call& call);
}  // namespace fused

namespace conv {
void Forward(Call& call);
void BackwardData(Call& call);
void BackwardWeights(Call& call);
}  // namespace conv

namespace ctc {
void LossAndGradient(Call& call);
}  // namespace ctc

namespace lrn {
void Forward(Call& call);
void Backward(Call& call);
}  // namespace lrn

}  // namespace jax_cudnn
