#include "conv/problem.h"

#include <algorithm>

namespace jax_cudnn::conv {

const char* Problem::PassName() const {
  constexpr const char* kNames[] = {"forward", "backward_data", "backward_weights"};
  return kNames[static_cast<int>(pass)];
}

Shape Problem::StridesOf(const Shape& shape) const {
  Shape strides(shape.size());
  int64_t next = 1;
  const auto place = [&](size_t axis) { strides[axis] = std::exchange(next, next * shape[axis]); };
  if (channels_last) place(1);
  for (size_t axis = shape.size() - 1; axis >= 2; --axis) place(axis);
  if (!channels_last) place(1);
  place(0);
  return strides;
}

std::string Problem::ToString() const {
  using jax_cudnn::ToString;
  return Concat("conv ", PassName(), " ", ToString(dtype),
                channels_last ? " channels_last" : " channels_first", " x=", ToString(x),
                " w=", ToString(w), " stride=", ToString(stride), " dilation=", ToString(dilation),
                " padding=", ToString(pad_before), ToString(pad_after),
                highest_precision ? " precision=highest" : "", bias ? " bias" : "",
                residual ? " residual" : "");
}

Problem ReadProblem(const CudnnCall& call, Pass pass, const Buffer& x, const Buffer& w,
                    const Buffer& y) {
  const size_t rank = x.dimensions().size();
  Require(rank >= 3 && rank <= 5, "x must have 1 to 3 spatial axes");
  Require(w.element_type() == x.element_type() && y.element_type() == x.element_type(),
          "x, w and y must have one dtype");
  const bool channels_last = call.Attribute<bool>("channels_last");
  // cuDNN has no 1-D convolution, so such a one gets a leading spatial axis of size 1.
  const auto read_shape = [&](const Buffer& buffer, const char* name) {
    Shape shape = ShapeOf(buffer, name, rank);
    if (channels_last) std::rotate(shape.begin() + 1, shape.end() - 1, shape.end());
    if (rank == 3) shape.insert(shape.begin() + 2, 1);
    return shape;
  };
  const auto read_window = [&](const char* name, int64_t least) {
    const auto given = call.Attribute<xla::ffi::Span<const int64_t>>(name);
    Require(given.size() == rank - 2, name, " must have one value for each spatial axis");
    Shape values(rank == 3, least);
    for (int64_t value : given) {
      Require(Narrow(value, name) >= least, name, " must be at least ", least);
      values.push_back(value);
    }
    return values;
  };
  const Problem problem{
      .pass = pass,
      .dtype = x.element_type(),
      .channels_last = channels_last,
      .x = read_shape(x, "x"),
      .w = read_shape(w, "w"),
      .y = read_shape(y, "y"),
      .stride = read_window("stride", 1),
      .dilation = read_window("dilation", 1),
      .pad_before = read_window("pad_before", 0),
      .pad_after = read_window("pad_after", 0),
      .highest_precision = call.Attribute<bool>("highest_precision"),
  };
  Require(problem.x[1] % problem.w[1] == 0 && problem.w[0] % (problem.x[1] / problem.w[1]) == 0,
          "the channels of x and w don't divide into groups");
  Require(pass != Pass::kBackwardWeights || problem.pad_before == problem.pad_after,
          "the weight gradient needs even padding");
  Shape expected = {problem.x[0], problem.w[0]};
  for (size_t i = 0; i < problem.stride.size(); ++i) {
    const int64_t padded = problem.pad_before[i] + problem.x[i + 2] + problem.pad_after[i];
    const int64_t reach = problem.dilation[i] * (problem.w[i + 2] - 1) + 1;
    expected.push_back(padded < reach ? 0 : (padded - reach) / problem.stride[i] + 1);
  }
  Require(problem.y == expected, "the shape of y doesn't follow from those of x and w");
  return problem;
}

}  // namespace jax_cudnn::conv
