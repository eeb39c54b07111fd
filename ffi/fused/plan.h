#pragma once

#include <string>
#include <tuple>

#include "common/call.h"
#include "fused/arguments.h"

namespace jax_cudnn::fused {

// What the choice of a variant depends on. It is also the key of its plan.
struct Problem {
  std::string mode;
  DataType dtype;
  int64_t members, batch, directions, hidden;
  bool clips, backward;
  std::string tiling;  // empty for the best

  auto operator<=>(const Problem&) const = default;

  std::string ToString() const;
};

// The variant that should finish first. It is estimated, not timed: variants differ in their
// rounding, and results must repeat bit for bit.
class Plan {
 public:
  Plan(Device& device, const Problem& problem);

  void Launch(const Arguments& arguments, cudaStream_t stream) const;

 private:
  Variant::Kernel kernel_{};
  int blocks_ = 0, clusters_ = 0;
};

// The name, largest hidden size, blocks and sequences of each tiling that is compiled.
std::vector<std::tuple<std::string, int, int, int>> Tilings();

// The largest hidden size for which a device can hold a cluster; 0 if it has no clusters.
int LargestHidden(int ordinal);

}  // namespace jax_cudnn::fused
