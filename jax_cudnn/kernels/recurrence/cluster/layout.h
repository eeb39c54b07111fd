// What each block of a cluster holds.
#pragma once

#include "recurrence/tiling.h"

namespace jax_cudnn::recurrence {

// With stints, the mail starts with this many counts, and a block needs this much shared memory.
constexpr int kStintCounts = 1024, kStintBytes = 1024;

constexpr int kFeedRunBytes = 32 * 64;  // of the weights from a run of inputs to a tile of sums
constexpr int kFeedSlots = 8;           // A block holds the rows of this many steps.

// A block's weights for one matmul, in tiles of 32 by 32, spread over its matmul warps.
struct WeightTiles {
  int rows, columns;
  bool is_exact;
  int lane_rows;  // With 3, a warp takes 8 units of all three gates, so that no warp is idle.

  // The warps split the rows. If there are few rows, or more columns than a warp can hold, they
  // also halve the columns, and each sum has two parts. Exact matmuls are slow enough to split the
  // columns over as many warps as they can.
  constexpr int Parts() const {
    if (!is_exact) return columns % 2 == 0 && (rows < 4 || columns > 8) ? 2 : 1;
    int parts = 1;
    while (columns % (2 * parts) == 0 && 2 * parts * rows <= kMatmulWarps) parts *= 2;
    return parts;
  }
  constexpr int WarpRows() const { return CeilDiv(rows * Parts(), kMatmulWarps); }
  constexpr int WarpColumns() const { return columns / Parts(); }
  constexpr int BusyWarps() const { return rows / WarpRows() * Parts() * 4 / lane_rows; }
};

struct ClusterLayout {
  Layer layer;
  Tiling tiling;

  // Forward, the rows are the block's gates and the columns are the whole operand. Backward, it is
  // the same matrix, transposed.
  constexpr WeightTiles Weights(int k) const {
    const int own = layer.matmuls[k].gates * tiling.block_units / 32, all = tiling.Units() / 32;
    if (layer.is_backward) return {all, own, layer.is_exact, 4};
    const bool is_by_gate = layer.is_exact && layer.matmuls[k].gates == 3 && own <= 6;
    return {own, all, layer.is_exact, is_by_gate ? 3 : 4};
  }

  // The first matmul also hands on this many tiles of sums from the feed.
  constexpr int FeedRows(int k) const {
    return k == 0 && layer.feed.inputs > 0 && !layer.is_backward ? Weights(0).rows : 0;
  }
  constexpr int FeedBytes() const {
    const int run = FeedRows(0) * kFeedRunBytes + kFeedSlots * tiling.sequences * 64;
    return FeedRows(0) > 0 ? layer.feed.Runs() * run : 0;
  }

  // The size of a reduction's channel: two steps' partial results from up to 16 blocks, and a
  // barrier for each step.
  constexpr int TotalBytes() const {
    return 2 * tiling.Groups() * (64 * tiling.GroupSize() * layer.reduction_size + 128);
  }

  // The shared memory of the reductions and of the first `matmuls`. Each of those has two steps'
  // operands, scales and sums, with their barriers.
  constexpr int SharedBytes(int matmuls) const {
    int bytes = layer.reductions * TotalBytes();
    for (int k = 0; k < matmuls; ++k) {
      const WeightTiles tiles = Weights(k);
      const int sequence_bytes = 64 * tiling.Width() * (tiles.columns + 1) +
                                 128 * (tiles.rows * tiles.Parts() + FeedRows(k));
      bytes += 2 * tiling.Groups() * (tiling.GroupSize() * sequence_bytes + 256);
    }
    return bytes;
  }
};

}  // namespace jax_cudnn::recurrence
