// One pass of a recurrence, as Python describes it.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "common/error.h"
#include "recurrence/arguments.h"

namespace jax_cudnn::recurrence {

// For each matmul: its gates, and the units of its operand and of each gate.
using Matmuls = std::vector<std::array<int64_t, 3>>;

// A forward layer in one direction, which is all that decides whether a tiling fits.
Layer LayerOf(int64_t hidden, const Matmuls& matmuls, int64_t reductions, int64_t reduction_size,
              bool is_exact);

constexpr int kLongSteps = 100;

// Everything that a kernel and its launch depend on. It is also the key of the plan.
struct Problem {
  int64_t members, batch, directions, hidden;
  Matmuls matmuls;
  int64_t reductions, reduction_size;
  int64_t inner_batch;
  std::vector<int64_t> arrays;  // for each: its `Role`, and then the fields of an `Array`
  int64_t feed_inputs;          // With any, the list of inputs is not read.
  int64_t unit_registers;       // roughly, what a cell thread needs for each of its units
  bool is_affine;               // in its one state, with no stage
  int64_t states;
  bool is_long;  // enough for a cluster to load the weights once more
  bool has_exact_matmuls;
  bool is_backward, is_training, starts_reversed, has_skips, has_resets;
  std::string dtype;
  std::string tiling;       // empty for the best
  std::string cell_name;    // for reports alone
  std::string cell_source;  // defines `Cell`
  // Python sizes the mail for its own GPUs. An exported program may meet one that would want more.
  int64_t mail_bytes = INT64_MAX;

  auto operator<=>(const Problem&) const = default;

  Layer ToLayer() const;
  std::string ToString() const;
};

// `source` is a handler's call, or the same attributes as Python gives them ahead of the call.
template <typename Source>
Problem ReadProblem(const Source& source, int64_t members, int64_t batch, int64_t steps) {
  const auto count = [&](const std::string& name) {
    return source.template Attribute<int64_t>(name.c_str());
  };
  const auto flag = [&](const char* name) { return source.template Attribute<bool>(name); };
  const auto text = [&](const char* name) {
    return std::string(source.template Attribute<std::string_view>(name));
  };
  Matmuls matmuls;
  for (int k = 0; k < count("matmuls"); ++k) {
    const std::string n = std::to_string(k);
    matmuls.push_back(
        {count("gates_" + n), count("operand_units_" + n), count("result_units_" + n)});
  }
  const Problem problem = {
      .members = Narrow(members, "the number of members"),
      .batch = Narrow(batch, "the batch size"),
      .directions = count("directions"),
      .hidden = count("hidden"),
      .matmuls = matmuls,
      .reductions = count("reductions"),
      .reduction_size = count("reduction_size"),
      .inner_batch = count("inner_batch"),
      .arrays = source.Integers("arrays"),
      .feed_inputs = count("feed_inputs"),
      .unit_registers = 3 * (count("sums") + count("states") + count("constants")) +
                        2 * (count("totals") + count("scalars")) + count("outputs"),
      .is_affine = flag("is_affine"),
      .states = count("states"),
      .is_long = steps >= kLongSteps,
      .has_exact_matmuls = flag("has_exact_matmuls"),
      .is_backward = flag("is_backward"),
      .is_training = flag("is_training"),
      .starts_reversed = flag("starts_reversed"),
      .has_skips = flag("has_skips"),
      .has_resets = flag("has_resets"),
      .dtype = text("dtype"),
      .tiling = text("tiling"),
      .cell_name = text("cell_name"),
      .cell_source = text("cell_source")};
  problem.ToLayer();  // checks it
  return problem;
}

}  // namespace jax_cudnn::recurrence
