#pragma once

#include <array>
#include <string>

#include "common/cudnn_call.h"

namespace jax_cudnn::rnn {

// Every array of a forward and a backward pass.
enum Role {
  kReserve,  // first, so that both passes have it at one place in the arena
  kWeights,
  kX,
  kInitialH,
  kInitialC,
  kY,
  kFinalH,
  kFinalC,
  kDWeights,
  kDX,
  kDInitialH,
  kDInitialC,
  kDY,
  kDFinalH,
  kDFinalC,
  kWorkspace,
  kRoleCount
};

// A dense, time-major stack. It is also the key of its plan.
struct Problem {
  cudnnRNNMode_t mode;
  DataType dtype;
  int64_t steps, batch, input, hidden, out, layers, directions;
  bool training, highest_precision;
  bool clip, clip_nan;
  double clip_low, clip_high;

  auto operator<=>(const Problem&) const = default;

  int64_t Gates() const;
  // Whether cuDNN's 32-bit indices hold. `largest_batch`, in Python, says what they run over.
  bool CanIndex(bool is_persistent) const;
  bool IsProjected() const { return out != hidden; }
  int64_t InputOf(int64_t layer) const { return layer ? directions * out : input; }
  // Not for the reserve or the workspace, whose sizes are the plan's to say.
  Shape ShapeOf(Role role) const;
  std::string ToString() const;
};

Problem ReadProblem(const CudnnCall& call, const Buffer& x, const Buffer& h, bool training);

}  // namespace jax_cudnn::rnn
