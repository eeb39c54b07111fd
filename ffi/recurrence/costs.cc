#include "recurrence/costs.h"

#include <algorithm>
#include <cmath>

#include "recurrence/cluster/layout.h"
#include "recurrence/grid/layout.h"
#include "recurrence/panel/layout.h"

namespace jax_cudnn::recurrence {
namespace {

// This was fitted on an H200, and is within 13% there.
float InCluster(const Layer& layer, const Tiling& tiling, int k) {
  struct Cost {
    float fixed, per_tile, per_unit, per_peer_sequence, second_group, per_unit_of_second_group;
  };
  constexpr Cost kForward = {0.251f, 0.0051f, 0.055f, 0.0016f, 0.13f, 0.049f},
                 kBackward = {0.322f, 0.0043f, 0.045f, 0.0032f, 0.139f, 0.074f};
  const Cost& cost = layer.is_backward ? kBackward : kForward;
  const WeightTiles tiles = ClusterLayout{layer, tiling}.Weights(k);
  const int peers = tiling.blocks > 1 ? tiling.blocks : 0;
  const int units = tiling.ThreadUnits();
  return cost.fixed + cost.per_tile * tiles.rows * tiles.columns + cost.per_unit * units +
         cost.per_peer_sequence * peers * tiling.GroupSize() +
         (tiling.Groups() - 1) * (cost.second_group + cost.per_unit_of_second_group * units);
}

// The smaller the layer, the more of this its matmul warps do while they wait. It was fitted on an
// H100, and errs on the high side.
float InFeed(const Layer& layer, const Tiling& tiling) {
  const int runs = layer.feed.IsExact() ? layer.feed.inputs / 2 : layer.feed.Runs();
  const float each = 0.04f + 0.012f * ClusterLayout{layer, tiling}.FeedRows(0) * runs;
  return tiling.Groups() * each * std::clamp(layer.hidden / 256.f, 0.5f, 1.f);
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

// A warpgroup waits, multiplies, exchanges shares and steps, one after another. Fitted on an H200
// in bfloat16, within 15%, and then lowered by as much as the two estimates above are too low.
float InPanel(const Layer& layer, const Tiling& tiling, int k) {
  const PanelMatmul matmul = PanelLayout{layer, tiling}.Matmul(k);
  const int split = matmul.Split(), shares = (split - 1) * matmul.results.planes;
  const float exchange = split > 1 ? 0.2f + 0.25f * shares + 0.03f * split * split : 0;
  const float slabs = matmul.Slabs() * (0.14f + 0.0012f * matmul.Columns());
  return 0.85f * ((layer.is_backward ? 5 : 3) + slabs + 0.4f * matmul.SpilledSlabs() + exchange);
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
  // `most_registers` and `hop` are estimates. Past this many registers, a thread's units spill.
  const float most_registers = tiling.exchange == Exchange::kPanel ? 160 : 192;
  const int cells = tiling.ThreadUnits() * tiling.Groups();
  const float crowding = std::max(1.f, cells * unit_registers / most_registers);
  const float hop = tiling.exchange == Exchange::kGrid ? 0.8f : tiling.blocks > 1 ? 0.2f : 0;
  float total = layer.reductions * (hop + 0.1f * cells);
  const auto in_grid = layer.is_exact ? ExactlyInGrid : InGrid;
  const auto in_cluster = layer.is_exact ? ExactlyInCluster : InCluster;
  const auto of_matmul = tiling.exchange == Exchange::kPanel  ? InPanel
                         : tiling.exchange == Exchange::kGrid ? in_grid
                                                              : in_cluster;
  for (int k = 0; k < layer.matmul_count; ++k) total += of_matmul(layer, tiling, k);
  if (layer.feed.inputs > 0) total += InFeed(layer, tiling);
  return total * crowding * crowding;
}

float ScalingSlowdown(const Tiling& tiling) {
  return tiling.exchange == Exchange::kPanel  ? 1.25f
         : tiling.exchange == Exchange::kGrid ? 1.15f
                                              : 1;
}

// These three were fitted on an H100. A fence waits longer the more the GPU is storing.
float ChainingMicroseconds(int64_t units) { return 0.02f + 4.7e-6f * units; }
float TileMicroseconds(const Bridge& bridge) { return 1.4f + 0.45f * bridge.Slabs(); }
float TileLagMicroseconds(const Bridge& bridge) { return 1.2f * TileMicroseconds(bridge); }

float LibraryMicroseconds(const Bridge& bridge, int64_t rows) {
  constexpr float kProductBytes = 6e8f, kBytes = 2.5e6f;  // in a microsecond
  const float bytes = float(rows) * bridge.operand_bytes;
  const float masking = bridge.mask == Mask::kNone ? 0 : 2 * std::min(bridge.depth, bridge.columns);
  return 4 + bytes * masking / kBytes +
         bytes * std::max(bridge.depth * bridge.columns / kProductBytes,
                          (bridge.depth + bridge.columns) / kBytes);
}

float UnfedMicroseconds(const Layer& layer, int64_t rows) {
  Bridge bridge{};
  bridge.depth = layer.feed.inputs, bridge.operand_bytes = layer.feed.value_bytes;
  bridge.columns = layer.directions * layer.matmuls[0].gates * layer.hidden;
  // Memory bounds a float32 pass in training, and in 16 bits the input is first padded.
  const bool is_memory_bound = layer.is_training && bridge.operand_bytes == 4;
  return LibraryMicroseconds(bridge, rows) * (is_memory_bound ? 1.5f : 1.15f);
}

}  // namespace jax_cudnn::recurrence
