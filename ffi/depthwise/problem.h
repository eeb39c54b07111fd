// What a depthwise kernel is compiled for. The batch and the image's size are not part of it.
#pragma once

#include <array>
#include <string>
#include <tuple>

#include "common/error.h"
#include "depthwise/form.h"
#include "jit/source.h"

namespace jax_cudnn::depthwise {

struct Problem {
  std::string dtype;
  Form form;
  int waves;  // the most blocks to launch, in multiples of those that the device holds at once

  // Refuses what the kernels can't run.
  void Check() const;

  jit::Source Source() const;
  jit::Source SourceOfTotal() const;  // of the kernel that adds up the shares of dw

  std::string ToString() const;
  std::string TilingName() const;

  bool operator<(const Problem& other) const {
    return std::tuple(Fields(), waves, dtype) <
           std::tuple(other.Fields(), other.waves, other.dtype);
  }

 private:
  std::array<int, 22> Fields() const;  // of the form, in order
};

// From a call's attributes, or from Python's.
template <typename Attributes>
Problem ReadProblem(const Attributes& attributes) {
  const auto number = [&](const std::string& name) {
    return Narrow(attributes.template Attribute<int64_t>(name.c_str()), name.c_str());
  };
  const auto flag = [&](const char* name) { return attributes.template Attribute<bool>(name); };
  const auto axis = [&](const std::string& name) {
    return Axis{number(name + "_window"), number(name + "_stride"), number(name + "_dilation"),
                number(name + "_before"), number(name)};
  };
  const Problem problem = {
      std::string(attributes.template Attribute<std::string_view>("dtype")),
      {axis("rows"), axis("columns"), number("x_channels"), number("y_channels"), number("vector"),
       number("lanes"), number("teams"), number("blocks"), flag("finds_y"), flag("finds_dx"),
       flag("finds_dw"), flag("has_bias"), flag("has_residual"), flag("has_relu")},
      number("waves")};
  problem.Check();
  return problem;
}

}  // namespace jax_cudnn::depthwise
