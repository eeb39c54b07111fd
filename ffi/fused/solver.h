// Finds how to spread a recurrence over a GPU. It is plain arithmetic, and needs no GPU.
#pragma once

#include <string>
#include <vector>

#include "fused/problem.h"
#include "kernels/tiling.h"

namespace jax_cudnn::fused {

constexpr int kMostClusterBlocks = 16;

// What a device has room for.
struct Limits {
  int architecture;
  int registers, shared_bytes;  // of a block
  // For clusters of 1, 2, 3 and more blocks: how many run at once, a block to a multiprocessor.
  std::vector<int> resident_clusters;
};

std::string NameOf(const Tiling& tiling);

// Those with which a device can run both passes of a cell.
std::vector<Tiling> Tilings(const Limits& limits, int recurrent_gates);

// The one that should finish first. It is estimated, not timed: tilings differ in their rounding,
// and results must repeat bit for bit.
Tiling Solve(const Limits& limits, const Problem& problem);

int64_t Clusters(const Problem& problem, const Tiling& tiling);

}  // namespace jax_cudnn::fused
