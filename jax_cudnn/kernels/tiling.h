// How a layer is spread over a cluster. The host solves for a tiling, and the kernels follow it.
#pragma once

namespace jax_cudnn::fused {

// A block's first warps step the cells and move the data. The others only multiply.
constexpr int kCellThreads = 128, kProductWarps = 8, kThreads = kCellThreads + 32 * kProductWarps;

// A block's weights, in tiles of 32 by 32, spread over its product warps.
struct WeightTiles {
  int rows, columns;

  // Warps share out the rows. With few rows, or more columns than a warp can hold, they also halve
  // the columns, and each sum has two parts.
  constexpr int Parts() const { return columns % 2 == 0 && (rows < 4 || columns > 8) ? 2 : 1; }
  constexpr int WarpRows() const { return (rows * Parts() - 1) / kProductWarps + 1; }
  constexpr int WarpColumns() const { return columns / Parts(); }
  constexpr int BusyWarps() const { return rows / WarpRows() * Parts(); }
};

// A cluster serves a few sequences, for one direction of one set of weights. Its blocks share out
// the units. The sequences form groups of 4 or 8, which take turns: while one is multiplied,
// another is stepped or on its way. A cell thread owns a few units, of one sequence in each group.
struct Tiling {
  int blocks, block_units, sequences;

  // A wide cluster's exchange is long enough to hide a second group.
  constexpr int Groups() const { return sequences > (blocks > 8 ? 4 : 8) ? 2 : 1; }
  constexpr int GroupSize() const { return sequences / Groups(); }
  constexpr int ThreadUnits() const { return block_units * GroupSize() / kCellThreads; }
  constexpr int Units() const { return blocks * block_units; }

  // Forward, the rows are the block's gates and the columns are all of h. Backward, it is the same
  // matrix, transposed.
  constexpr WeightTiles Weights(int gates, bool is_backward) const {
    const int own = gates * block_units / 32, all = Units() / 32;
    return is_backward ? WeightTiles{all, own} : WeightTiles{own, all};
  }

  // Two steps' operands, scales and sums, each message with room for its barrier.
  constexpr int SharedBytes(int gates, bool is_backward) const {
    const WeightTiles tiles = Weights(gates, is_backward);
    const int sequence_bytes = 64 * (tiles.columns + 1) + 128 * tiles.rows * tiles.Parts();
    return 2 * Groups() * (GroupSize() * sequence_bytes + 256);
  }
};

}  // namespace jax_cudnn::fused
