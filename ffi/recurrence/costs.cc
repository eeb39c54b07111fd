#include "recurrence/costs.h"

#include <algorithm>
#include <cmath>

#include "recurrence/cluster/layout.h"
#include "recurrence/grid/layout.h"

namespace jax_cudnn::recurrence {
namespace {

// This was fitted on an H200, and is within 13% there.
float InCluster(const Layer& layer, const Tiling& tiling, int k) {
  struct Cost {
    float fixed, per_tile, per_unit, per_peer_sequence, second_group, per_unit_of_second_group;
  };
  constexpr Cost kForward = {0.251f, 0.0051f, 0.055f, 0.0016f, 0.122f, 0.049f},
                 kBackward = {0.322f, 0.0043f, 0.045f, 0.0032f, 0.139f, 0.074f};
  const Cost& cost = layer.is_backward ? kBackward : kForward;
  const WeightTiles tiles = ClusterLayout{layer, tiling}.Weights(k);
  const int peers = tiling.blocks > 1 ? tiling.blocks : 0;
  const int units = tiling.ThreadUnits();
  return cost.fixed + cost.per_tile * tiles.rows * tiles.columns + cost.per_unit * units +
         cost.per_peer_sequence * peers * tiling.GroupSize() +
         (tiling.Groups() - 1) * (cost.second_group + cost.per_unit_of_second_group * units);
}

// A step takes one group's round trip or all groups' turns at the matmul, and more where the two
// are close. Fitted on an H100, within 22%.
float InGrid(const Layer& layer, const Tiling& tiling, int k) {
  const GridLayout layout = {layer, tiling};
  const GridMatmul matmul = layout.Matmul(k);
  const int is_split = matmul.Split() > 1, units = tiling.ThreadUnits(), groups = tiling.Groups();
  const float tiles = float(layout.SharedTiles(k)) / matmul.TurnGroups();
  const float turn = 0.118f + 0.044f * tiles + 0.16f * is_split + 0.078f * units;
  const float trip =
      0.74f + 0.52f * is_split + 0.19f * units + 0.045f * matmul.WarpChunks() * groups;
  return std::hypot(trip, groups * turn);
}

// With exact matmuls, a step takes one group's round trip or all groups' multiply-adds. These two
// were fitted on an H200, mostly within 20%.
float ExactlyInCluster(const Layer& layer, const Tiling& tiling, int k) {
  const WeightTiles tiles = ClusterLayout{layer, tiling}.Weights(k);
  const int peers = tiling.blocks > 1 ? tiling.blocks : 0;
  const int sums = tiling.ThreadUnits() * layer.matmuls[k].gates;
  const int turns = CeilDiv(tiles.BusyWarps(), 4) * tiles.WarpRows();  // of a scheduler
  const auto work = [&](int sequences) {
    const int runs = tiles.lane_rows * tiles.WarpColumns() * sequences;  // of 8 each
    return turns * (0.082f + 0.006125f * runs);
  };
  const float full = work(tiling.GroupSequences()), trip = 0.27f + 0.009f * sums + 0.016f * peers;
  const float all = (tiling.Groups() - 1) * full + work(tiling.LastGroupSequences());
  return std::max(trip + full, all + tiling.Groups() * (0.04f + 0.03f * sums));
}

float ExactlyInGrid(const Layer& layer, const Tiling& tiling, int k) {
  const GridMatmul matmul = GridLayout{layer, tiling}.Matmul(k);
  const int is_split = matmul.Split() > 1;
  const float work =
      0.25f * matmul.WarpChunks() + matmul.WarpTiles() * (0.01f + 0.029f * tiling.GroupSequences());
  const float turn = work + 0.15f * is_split + 0.24f * tiling.ThreadUnits();
  return std::max(0.71f + 0.59f * is_split + work, tiling.Groups() * turn);
}

}  // namespace

float StepMicroseconds(const Layer& layer, const Tiling& tiling, int unit_registers) {
  // `kMaxRegisters` and `hop` are estimates. Past this many registers, a thread's units spill.
  constexpr float kMaxRegisters = 192;
  const int cells = tiling.ThreadUnits() * tiling.Groups();
  const float crowding = std::max(1.f, cells * unit_registers / kMaxRegisters);
  const float hop = tiling.exchange == Exchange::kGrid ? 0.8f : tiling.blocks > 1 ? 0.2f : 0;
  float total = layer.reductions * (hop + 0.1f * cells);
  const auto in_grid = layer.is_exact ? ExactlyInGrid : InGrid;
  const auto in_cluster = layer.is_exact ? ExactlyInCluster : InCluster;
  for (int k = 0; k < layer.matmul_count; ++k)
    total += (tiling.exchange == Exchange::kGrid ? in_grid : in_cluster)(layer, tiling, k);
  return total * crowding * crowding;
}

}  // namespace jax_cudnn::recurrence
