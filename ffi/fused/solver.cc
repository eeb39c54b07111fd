#include "fused/solver.h"

#include <algorithm>

namespace jax_cudnn::fused {
namespace {

// A product thread's registers: for each tile of weights, and for all else.
constexpr int kTileRegisters = 16, kOtherRegisters = 40;

// A step's microseconds, fitted on an H200 to `python -m benchmarks --suites tilings`, within 13%.
struct StepCost {
  float fixed, per_tile, per_unit, per_peer_sequence, second_group, per_unit_of_second_group;
};
constexpr StepCost kForwardCost = {0.251f, 0.0051f, 0.055f, 0.0016f, 0.122f, 0.049f},
                   kBackwardCost = {0.322f, 0.0043f, 0.045f, 0.0032f, 0.139f, 0.074f};

float StepMicroseconds(const Tiling& tiling, const Problem& problem) {
  const StepCost& cost = problem.is_backward ? kBackwardCost : kForwardCost;
  const WeightTiles tiles = tiling.Weights(problem.recurrent_gates, problem.is_backward);
  const int peers = tiling.blocks > 1 ? tiling.blocks : 0;
  const int units = tiling.ThreadUnits();
  return cost.fixed + cost.per_tile * tiles.rows * tiles.columns + cost.per_unit * units +
         cost.per_peer_sequence * peers * tiling.GroupSize() +
         (tiling.Groups() - 1) * (cost.second_group + cost.per_unit_of_second_group * units);
}

bool Fits(const Limits& limits, const Tiling& tiling, int gates, bool is_backward) {
  const WeightTiles tiles = tiling.Weights(gates, is_backward);
  const int warp_rows = tiles.WarpRows(), block_rows = tiling.block_units / 32;
  const int registers = kTileRegisters * warp_rows * tiles.WarpColumns() + kOtherRegisters;
  // Backward, a warp's rows go to whole blocks or to a part of one.
  const bool is_aligned =
      !is_backward || warp_rows % block_rows == 0 || block_rows % warp_rows == 0;
  return tiles.rows % warp_rows == 0 && tiles.BusyWarps() <= kProductWarps && is_aligned &&
         tiling.ThreadUnits() <= kUnitAlignment && registers * kThreads <= limits.registers &&
         tiling.SharedBytes(gates, is_backward) <= limits.shared_bytes;
}

}  // namespace

std::string NameOf(const Tiling& tiling) {
  return Concat("cluster_", tiling.blocks, "x", tiling.block_units, "x", tiling.sequences);
}

std::vector<Tiling> Tilings(const Limits& limits, int recurrent_gates) {
  Require(recurrent_gates > 0 && recurrent_gates < 1024, "a cell can't have ", recurrent_gates,
          " recurrent gates");
  std::vector<Tiling> tilings;
  for (int blocks = 1; blocks <= std::ssize(limits.resident_clusters); ++blocks) {
    if (limits.resident_clusters[blocks - 1] == 0) continue;
    for (const int block_units : {32, 64, 128}) {
      for (const int sequences : {4, 8, 16}) {
        const Tiling tiling = {blocks, block_units, sequences};
        if (Fits(limits, tiling, recurrent_gates, false) &&
            Fits(limits, tiling, recurrent_gates, true))
          tilings.push_back(tiling);
      }
    }
  }
  return tilings;
}

int64_t Clusters(const Problem& problem, const Tiling& tiling) {
  return problem.members * problem.directions * ((problem.batch - 1) / tiling.sequences + 1);
}

Tiling Solve(const Limits& limits, const Problem& problem) {
  std::vector<Tiling> tilings = Tilings(limits, problem.recurrent_gates);
  std::erase_if(tilings, [&](const Tiling& tiling) {
    return tiling.Units() < problem.hidden ||
           (!problem.tiling.empty() && problem.tiling != NameOf(tiling));
  });
  Require(!tilings.empty(), "no fused kernel ", problem.tiling,
          " fits this hidden size and device");
  return std::ranges::min(tilings, {}, [&](const Tiling& tiling) {
    const int resident = limits.resident_clusters[tiling.blocks - 1];
    return StepMicroseconds(tiling, problem) * ((Clusters(problem, tiling) - 1) / resident + 1);
  });
}

}  // namespace jax_cudnn::fused
