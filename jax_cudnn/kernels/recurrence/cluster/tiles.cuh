// How a cluster's operands, sums and weights are cut into tiles of 32.
#pragma once

#include "recurrence/cluster/layout.h"
#include "recurrence/matmul.cuh"

namespace cluster {

// 32 operands for each sequence of a group. A lane multiplies 8 of them.
struct OperandTile {
  Operand values[kGroupSize][32];

  // In bytes, where operand `index` of `sequence` lies in a run of tiles.
  static unsigned Offset(unsigned sequence, unsigned index) {
    return index / 32 * sizeof(OperandTile) + sizeof(Operand) * (32 * sequence + index % 32);
  }

  // One more tile follows the `tiles` of operands, with each block's scale for each sequence.
  static constexpr int kBlockScaleBytes = kGroupSize * sizeof(float);
  static unsigned ScaleOffset(int tiles, unsigned sequence) {
    return tiles * sizeof(OperandTile) + sequence * sizeof(float);
  }
};

// 32 float32 sums for each sequence of a group.
struct SumTile {
  uint4 lanes[kLaneSequences][32];

  // In bytes, where sum `row` of `sequence` lies in a run of tiles.
  static unsigned Offset(unsigned sequence, unsigned row) {
    const unsigned lane = row % 32 / 4 * 4 + sequence / kLaneSequences;
    const unsigned shuffled = lane ^ lane / 8;  // puts a sequence's rows in different banks
    return row / 32 * sizeof(SumTile) + 16 * (sequence % kLaneSequences * 32 + shuffled) +
           4 * (row % 4);
  }
};

constexpr int kBlockTiles = kBlockUnits / 32;

// One warp's tiles of a matmul's weights. A lane has 4 rows by 8 columns of each.
template <int kMatmul>
class WarpTiles {
  static constexpr bool kTransposed = kLayer.is_backward;
  static constexpr WeightTiles kTiles = ClusterLayout{kLayer, kTiling}.Weights(kMatmul);

 public:
  static constexpr int kRows = kTiles.rows, kColumns = kTiles.columns, kParts = kTiles.Parts();
  static constexpr int kWarpRows = kTiles.WarpRows(), kWarpColumns = kTiles.WarpColumns();
  static constexpr int kBusyThreads = 32 * kTiles.BusyWarps(), kLaneRows = kTiles.lane_rows;

  static bool IsIdle() { return threadIdx.x >= kCellThreads + kBusyThreads; }
  static unsigned Part() { return Warp() % kParts; }
  static unsigned Column(int k) { return Part() * kWarpColumns + k; }

  // In the backward pass, each block starts with another peer's rows, which spreads the traffic.
  static unsigned Row(int n) {
    const unsigned row = Warp() / kParts * kWarpRows + n;
    return kTransposed ? (row + BlockInTeam() * kBlockTiles) % kRows : row;
  }

  // The first of the sequences whose sums this lane ends with, and where they go in a run of tiles.
  static unsigned FirstSequence() { return ColumnLane() * kLaneSequences; }
  static unsigned SumOffset(unsigned tile) {
    return SumTile::Offset(FirstSequence(), 32 * tile + RowLane() * 4);
  }
  static unsigned ForwardSumOffset() { return SumOffset(Part() * kRows + Row(0)); }

 protected:
  static unsigned FirstColumn(int k) { return 32 * Column(k) + ColumnLane() * 8; }

  // This lane's weights in the warp's row `n` and column `k` of tiles.
  class Patch {
   public:
    Patch(const Matrix<kMatmul>& matrix, int n, int k) {
      const int row = 32 * Row(n) + RowLane() * 4, column = FirstColumn(k);
      const int own = kTransposed ? column : row, gate = own / kBlockUnits;
      const int first_to = BlockInTeam() * kBlockUnits + own % kBlockUnits;
      const int first_from = kTransposed ? row : column;
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        packs_[i] = matrix.template Load<4>(gate, first_to + (kTransposed ? i : i / 2),
                                            first_from + (kTransposed ? 0 : i % 2 * 4));
      }
    }

    float At(int row, int column) const {
      return kTransposed ? packs_[column][row] : packs_[2 * row + column / 4][column % 4];
    }

   private:
    Pack<Element, 4> packs_[8];
  };

 private:
  static unsigned Warp() { return (threadIdx.x - kCellThreads) / 32; }
};

}  // namespace cluster
