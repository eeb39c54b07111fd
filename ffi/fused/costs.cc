#include "fused/costs.h"

#include <algorithm>

#include "cluster/layout.h"
#include "grid/layout.h"

namespace jax_cudnn::fused {
namespace {

// Fitted on an H200, within 13%.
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

// A step is as long as one group's round trip, or as all groups' turns at the product. These
// numbers are estimates, and not yet fitted.
float InGrid(const Layer& layer, const Tiling& tiling, int k, int teams) {
  const GridLayout layout = {layer, tiling};
  const GridProduct product = layout.Product(k);
  const float megabytes =
      1e-6f * teams * tiling.blocks * kProductWarps * product.WarpChunks() * kChunkBytes;
  const float turn = 0.1f + 0.008f * product.WarpTiles() + 0.025f * layout.SharedTiles(k) +
                     0.02f * product.WarpBands() + 0.2f * megabytes;
  const float trip = 0.9f + 0.9f * (product.Split() > 1) + 0.1f * tiling.ThreadUnits();
  return std::max(trip + turn, tiling.Groups() * (turn + 0.2f)) + 0.05f * tiling.Groups();
}

}  // namespace

float StepMicroseconds(const Layer& layer, const Tiling& tiling, int teams) {
  float total = 0;
  for (int k = 0; k < layer.product_count; ++k) {
    total += tiling.exchange == Exchange::kGrid ? InGrid(layer, tiling, k, teams)
                                                : InCluster(layer, tiling, k);
  }
  return total;
}

}  // namespace jax_cudnn::fused
