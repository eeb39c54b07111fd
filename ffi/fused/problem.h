// One pass of a recurrence, as Python describes it.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "common/error.h"
#include "kernels/arguments.h"

namespace jax_cudnn::fused {

// All that its kernel and launch depend on. It is also the key of its plan.
struct Problem {
  int64_t members, batch, directions, hidden, recurrent_gates;
  bool is_backward, is_training, starts_reversed, has_skips, has_resets;
  std::string dtype;
  std::string tiling;       // empty for the best
  std::string cell_name;    // for reports alone
  std::string cell_source;  // defines `Cell`

  auto operator<=>(const Problem&) const = default;

  std::string ToString() const {
    return Concat(cell_name, is_backward ? " backward " : " forward ", dtype, " members=", members,
                  " batch=", batch, " hidden=", hidden, " directions=", directions);
  }
};

// `source` is a handler's call, or the same attributes given ahead of it.
template <typename Source>
Problem ReadProblem(const Source& source, int64_t members, int64_t batch) {
  const auto count = [&](const char* name) { return source.template Attribute<int64_t>(name); };
  const auto flag = [&](const char* name) { return source.template Attribute<bool>(name); };
  const auto text = [&](const char* name) {
    return std::string(source.template Attribute<std::string_view>(name));
  };
  const Problem problem = {.members = Narrow(members, "the number of members"),
                           .batch = Narrow(batch, "the batch size"),
                           .directions = count("directions"),
                           .hidden = Narrow(count("hidden"), "the hidden size"),
                           .recurrent_gates = count("recurrent_gates"),
                           .is_backward = flag("is_backward"),
                           .is_training = flag("is_training"),
                           .starts_reversed = flag("starts_reversed"),
                           .has_skips = flag("has_skips"),
                           .has_resets = flag("has_resets"),
                           .dtype = text("dtype"),
                           .tiling = text("tiling"),
                           .cell_name = text("cell_name"),
                           .cell_source = text("cell_source")};
  Require(problem.directions == 1 || problem.directions == 2, "there are 1 or 2 directions");
  Require(problem.hidden % kUnitAlignment == 0, "the hidden size must be a multiple of ",
          kUnitAlignment);
  return problem;
}

}  // namespace jax_cudnn::fused
