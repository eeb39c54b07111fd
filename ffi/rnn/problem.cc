#include "rnn/problem.h"

#include <algorithm>

namespace jax_cudnn::rnn {
namespace {

// In the order of cudnnRNNMode_t.
constexpr std::array<std::string_view, 4> kModes = {"relu", "tanh", "lstm", "gru"};

cudnnRNNMode_t ReadMode(const CudnnCall& call) {
  const auto name = call.Attribute<std::string_view>("mode");
  const auto found = std::ranges::find(kModes, name);
  Require(found != kModes.end(), "unknown mode ", name);
  return static_cast<cudnnRNNMode_t>(found - kModes.begin());
}

}  // namespace

int64_t Problem::Gates() const { return mode == CUDNN_LSTM ? 4 : mode == CUDNN_GRU ? 3 : 1; }

bool Problem::CanIndex(bool is_persistent) const {
  const double units = hidden, stacked_steps = layers * steps;
  const double per_sequence = is_persistent
                                  ? 8 * units * stacked_steps
                                  : std::max(units * std::max<int64_t>(8, layers), stacked_steps);
  return per_sequence * directions * batch < 0x1p31;
}

Shape Problem::ShapeOf(Role role) const {
  // A gradient has the shape of its array.
  switch (role >= kDWeights ? role - kDWeights + kWeights : role) {
    case kWeights: {
      const int64_t columns = input + (layers - 1) * InputOf(1) + layers * (out + 2);
      return {directions * hidden * (Gates() * columns + (IsProjected() ? layers * out : 0))};
    }
    case kX:
      return {steps, batch, input};
    case kY:
      return {steps, batch, directions * out};
    case kInitialH:
    case kFinalH:
      return {layers * directions, batch, out};
    default:
      return {layers * directions, batch, mode == CUDNN_LSTM ? hidden : 0};
  }
}

std::string Problem::ToString() const {
  return Concat(kModes[mode], training ? " training " : " inference ", jax_cudnn::ToString(dtype),
                " time=", steps, " batch=", batch, " input=", input, " hidden=", hidden,
                IsProjected() ? Concat(" projection=", out) : "", " layers=", layers,
                " directions=", directions, highest_precision ? " precision=highest" : "",
                clip ? Concat(" clip=", clip_low, ",", clip_high) : "");
}

Problem ReadProblem(const CudnnCall& call, const Buffer& x, const Buffer& h, bool training) {
  const Shape x_shape = ShapeOf(x, "x", 3);
  const Problem problem{
      .mode = ReadMode(call),
      .dtype = x.element_type(),
      .steps = Narrow(x_shape[0], "the number of steps"),
      .batch = Narrow(x_shape[1], "the batch size"),
      .input = Narrow(x_shape[2], "the input size"),
      .hidden = Narrow(call.Attribute<int64_t>("hidden"), "the hidden size"),
      .out = ShapeOf(h, "h", 3)[2],
      .layers = Narrow(call.Attribute<int64_t>("layers"), "the number of layers"),
      .directions = call.Attribute<int64_t>("directions"),
      .training = training,
      .highest_precision = call.Attribute<bool>("highest_precision"),
      .clip = call.Attribute<bool>("clip"),
      .clip_nan = call.Attribute<bool>("clip_nan"),
      .clip_low = call.Attribute<double>("clip_low"),
      .clip_high = call.Attribute<double>("clip_high"),
  };
  Require(problem.directions == 1 || problem.directions == 2, "directions must be 1 or 2");
  Require(problem.layers > 0, "layers must be positive");
  Require(problem.out <= problem.hidden && (problem.mode == CUDNN_LSTM || !problem.IsProjected()),
          "h has ", problem.out, " features, which hidden=", problem.hidden, " doesn't allow");
  Require(problem.clip_low <= problem.clip_high, "clip_low must be at most clip_high");
  Narrow(problem.ShapeOf(kWeights)[0], "the number of parameters");
  return problem;
}

}  // namespace jax_cudnn::rnn
