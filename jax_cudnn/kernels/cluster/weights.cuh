// A cluster's product, on tensor cores, with the weights in registers.
#pragma once

#include "cluster/layout.h"
#include "mma.cuh"

// Each lane of an `mma` ends with 4 rows of one or two sequences.
constexpr int kLaneSequences = kGroupSize / 4;

// 32 operands for each sequence of a group. A lane's 16 bytes are its share of two `mma`.
struct OperandTile {
  uint4 lanes[kGroupSize][4];

  // In bytes, where operand `index` of `sequence` lies in a run of tiles.
  static unsigned Offset(unsigned sequence, unsigned index) {
    return index / 32 * sizeof(OperandTile) + 2 * (32 * sequence + index % 32);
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

// One product's weights for a block's units, spread over its product warps.
template <int kProduct>
class Weights {
  static constexpr bool kTransposed = kLayer.is_backward;
  static constexpr WeightTiles kTiles = ClusterLayout{kLayer, kTiling}.Weights(kProduct);

 public:
  static constexpr int kRows = kTiles.rows, kColumns = kTiles.columns, kParts = kTiles.Parts();
  static constexpr int kWarpRows = kTiles.WarpRows(), kWarpColumns = kTiles.WarpColumns();
  static constexpr int kBusyThreads = 32 * kTiles.BusyWarps();

  static bool IsIdle() { return threadIdx.x >= kCellThreads + kBusyThreads; }
  static unsigned Part() { return Warp() % kParts; }
  static unsigned Column(int k) { return Part() * kWarpColumns + k; }

  // Transposed, each block starts with another peer's rows, which spreads the traffic.
  static unsigned Row(int n) {
    const unsigned row = Warp() / kParts * kWarpRows + n;
    return kTransposed ? (row + BlockInTeam() * kBlockTiles) % kRows : row;
  }

  // Where this lane's first operands lie in a run of tiles. A group of 4 fills the 8 columns of an
  // `mma` by giving each sequence two.
  static unsigned OperandOffset() {
    return OperandTile::Offset(Lane() / 4 * kGroupSize / 8, 32 * Column(0) + Lane() % 4 * 8);
  }

  // The first of the sequences whose sums this lane ends with, and where they go in a run of tiles.
  static unsigned FirstSequence() { return Lane() % 4 * kLaneSequences; }
  static unsigned SumOffset(unsigned tile) {
    return SumTile::Offset(FirstSequence(), 32 * tile + Lane() / 4 * 4);
  }

  explicit Weights(const Arguments& arguments) {
    if (kProducts > 1 && IsIdle()) return;
    const Matrix<kProduct> matrix(arguments);
    if constexpr (kIsScaled) {
      float magnitude = 0;
#pragma unroll 2
      for (int i = 0; i < kWarpRows * kWarpColumns; ++i) {
        const Patch patch = LoadPatch(matrix, i / kWarpColumns, i % kWarpColumns);
#pragma unroll
        for (int j = 0; j < 32; ++j)
          magnitude = MaxFiniteMagnitude(magnitude, patch.At(j / 8, j % 8));
      }
      scale_ = Scale::For(MaxOverWarp(magnitude));
    }
#pragma unroll
    for (int i = 0; i < kWarpRows * kWarpColumns; ++i) {
      const Patch patch = LoadPatch(matrix, i / kWarpColumns, i % kWarpColumns);
#pragma unroll
      for (int row = 0; row < 4; ++row) {
        weights_[i / kWarpColumns][i % kWarpColumns][row] =
            Fragment::Of([&](int column) { return patch.At(row, column) * scale_.factor; });
      }
    }
  }

  // Multiplies by a group's operands, and calls `deliver(row, n, sums)` for each of the warp's rows
  // of tiles and the lane's sequences. Each `kRun` columns from `k` on have `inverse_scale(k, n)`.
  template <int kRun = kWarpColumns, typename Port, typename Scales, typename Deliver>
  void Multiply(const Port& operands, int group, Scales inverse_scale, Deliver deliver) const {
#pragma unroll
    for (int row = 0; row < kWarpRows; ++row) {
      float totals[kLaneSequences][4];
#pragma unroll
      for (int first = 0; first < kWarpColumns; first += kRun) {
        // An `mma` takes far longer than its issue, so four sums are kept in flight.
        float sums[2][2][4] = {};
#pragma unroll
        for (int k = first; k < first + kRun; ++k)
          MultiplyTile(sums, weights_[row][k], operands.template Read<Operand, 8>(group, k));
#pragma unroll
        for (int n = 0; n < kLaneSequences; ++n) {
          const float factor = scale_.inverse * inverse_scale(first, n);
#pragma unroll
          for (int i = 0; i < 4; ++i) {
            const float sum = sums[i / 2][0][i % 2 * 2 + n] + sums[i / 2][1][i % 2 * 2 + n];
            totals[n][i] = first == 0 ? sum * factor : totals[n][i] + sum * factor;
          }
        }
      }
#pragma unroll
      for (int n = 0; n < kLaneSequences; ++n)
        deliver(row, n, Pack<float, 4>::Of([&](int i) { return totals[n][i]; }));
    }
  }

 private:
  using Fragment = Pack<Operand, 8>;

  // A lane's 4 rows by 8 columns of one tile.
  struct Patch {
    Pack<Element, 4> packs[8];

    float At(int row, int column) const {
      return kTransposed ? packs[column][row] : packs[2 * row + column / 4][column % 4];
    }
  };

  static unsigned Lane() { return threadIdx.x % 32; }
  static unsigned Warp() { return (threadIdx.x - kCellThreads) / 32; }

  static Patch LoadPatch(const Matrix<kProduct>& matrix, int n, int k) {
    const int row = 32 * Row(n) + Lane() / 4 * 4, column = 32 * Column(k) + Lane() % 4 * 8;
    const int own = kTransposed ? column : row, gate = own / kBlockUnits;
    const int first_to = BlockInTeam() * kBlockUnits + own % kBlockUnits;
    const int first_from = kTransposed ? row : column;
    Patch patch;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      patch.packs[i] = matrix.template Load<4>(gate, first_to + (kTransposed ? i : i / 2),
                                               first_from + (kTransposed ? 0 : i % 2 * 4));
    }
    return patch;
  }

  static void MultiplyTile(float (&sums)[2][2][4], const Fragment (&rows)[4], const Fragment& b) {
#pragma unroll
    for (int pair = 0; pair < 2; ++pair) {
      const uint32_t *upper = rows[2 * pair].words, *lower = rows[2 * pair + 1].words;
      Mma(sums[pair][0], {upper[0], lower[0], upper[1], lower[1]}, b.words[0], b.words[1]);
      Mma(sums[pair][1], {upper[2], lower[2], upper[3], lower[3]}, b.words[2], b.words[3]);
    }
  }

  Fragment weights_[kWarpRows][kWarpColumns][4];
  Scale scale_;
};
