// Finds how to spread a recurrence over a GPU. It is plain arithmetic, and needs no GPU.
#pragma once

#include <string>
#include <vector>

#include "recurrence/limits.h"
#include "recurrence/problem.h"
#include "recurrence/tiling.h"

namespace jax_cudnn::recurrence {

std::string NameOf(const Tiling& tiling);

// Lists the tilings with which a device can run both passes of a layer.
std::vector<Tiling> Tilings(const Limits& limits, const Layer& layer);

// Picks the tiling that should finish first. It estimates instead of timing, because tilings round
// differently and results must repeat bit for bit.
Tiling Solve(const Limits& limits, const Problem& problem);

// How much later a pass with a feed should finish than XLA's matmul and the same pass without one.
float FeedMicroseconds(const Limits& limits, const Problem& fed, int64_t steps);

// The time of a step, for all of the teams.
float PaceOf(const Limits& limits, const Problem& problem, const Tiling& tiling);

int SharedBytes(const Layer& layer, const Tiling& tiling);
// A cooperative tiling takes this much for each team that it runs at once.
int64_t LeastMailBytes(const Problem& problem, const Tiling& tiling);
int64_t Teams(const Problem& problem, const Tiling& tiling);
int ResidentTeams(const Limits& limits, const Tiling& tiling);
// How many times the teams fill the device. A network is one direction of one set of weights.
int64_t Waves(const Limits& limits, const Tiling& tiling, int64_t networks, int64_t batch);

}  // namespace jax_cudnn::recurrence
