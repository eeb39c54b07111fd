// How a grid's sums and weights are cut into bands and tiles.
#pragma once

#include "recurrence/grid/mail.cuh"
#include "recurrence/matmul.cuh"

namespace grid {

// In bytes, where a sum lies in a run of bands. Two rows of two sequences lie together, as a lane
// of an `mma` ends with them. Each pair of sequences is rotated, which spreads them over the banks.
inline unsigned SumOffset(unsigned sequence, unsigned row) {
  const unsigned pair = sequence / 2, rows = (row % kBandRows / 2 + 2 * pair) % 8;
  return row / kBandRows * kBandBytes + 128 * pair + 16 * rows + 8 * (sequence % 2) + 4 * (row % 2);
}

// One warp's tiles of matmul `k`. The first are held in registers, and the rest in shared memory.
template <int k>
class WarpTiles {
  static constexpr GridMatmul kMatmul = kLayout.Matmul(k);

 public:
  static constexpr int kSplit = kMatmul.Split(), kParts = kMatmul.Parts();
  static constexpr int kBands = kMatmul.WarpBands(), kChunks = kMatmul.WarpChunks();
  static constexpr int kBlockBands = kMatmul.BlockBands();
  static constexpr int kTurnGroups = kMatmul.TurnGroups(), kStageChunks = kMatmul.StageChunks();

  static unsigned Warp() { return (threadIdx.x - kCellThreads) / 32; }
  static unsigned Part() { return Warp() % kParts; }
  static unsigned FirstBand() { return Warp() / kParts * kBands; }  // of the block's

  // The first unit that this block finds results for.
  static unsigned FirstUnit() {
    return BlockInTeam() / kSplit * (kSplit > 1 ? kBlockBands * kBandRows : kBlockUnits);
  }
  static bool HasResults() { return FirstUnit() < kMatmul.results.units; }

  // This lane's word in the warp's chunk `n`, among those of the whole operand.
  static unsigned WordOf(int n) { return FirstWord() + n * kParts * kChunkWords; }
  static bool HasWord(int n) {
    return n < kWholeChunks || (n * kParts + Part() < kBlockChunks && WordOf(n) < unsigned{kWords});
  }

 protected:
  static constexpr int kTiles = kMatmul.WarpTiles(), kHeld = kLayout.HeldTiles(k);

  // A lane's 2 rows by 8 columns of one tile.
  class Patch {
    static constexpr int kRun = kLayer.is_backward ? 2 : 4;  // what lies together in memory

   public:
    Patch(const Matrix<k>& matrix, int tile) {
      const int n = tile / kBands, band = FirstBand() + tile % kBands;
      const bool in_bounds = HasWord(n) && band < kBlockBands;
      const int row = band * kBandRows + RowLane() * 2, column = WordOf(n) % kPlaneWords * 8;
#pragma unroll
      for (int i = 0; i < 16 / kRun; ++i) {
        if (!in_bounds) {
          packs_[i] = {};
        } else if constexpr (kLayer.is_backward) {
          packs_[i] =
              matrix.template Load<kRun>(WordOf(n) / kPlaneWords, column + i, FirstUnit() + row);
        } else {
          packs_[i] = matrix.template Load<kRun>(
              row / kBlockUnits, FirstUnit() + row % kBlockUnits + i / 2, column + i % 2 * 4);
        }
      }
    }

    float At(int row, int column) const {
      return kLayer.is_backward ? packs_[column][row] : packs_[2 * row + column / 4][column % 4];
    }

   private:
    Pack<Element, kRun> packs_[16 / kRun];
  };

  // `shared` is the address of the block's weights in shared memory.
  explicit WarpTiles(uint32_t shared) : shared_(shared + 16 * (threadIdx.x - kCellThreads)) {}

  // A lane's weights of a tile lie in pieces of 16 bytes.
  uint32_t SharedPlace(int tile, int piece) const {
    return shared_ + (2 * kTiling.Width() * (tile - kHeld) + piece) * kMatmulThreads * 16;
  }

 private:
  static constexpr int kWords = kMatmul.Words(), kPlaneWords = kMatmul.PlaneWords();
  static constexpr int kBlockChunks = kMatmul.BlockChunks();
  // These chunks need no bounds check.
  static constexpr int kWholeChunks =
      (kWords - (kSplit - 1) * kBlockChunks * kChunkWords) / (kParts * kChunkWords);

  static unsigned FirstWord() {
    return (BlockInTeam() % kSplit * kBlockChunks + Part()) * kChunkWords + ColumnLane();
  }

  uint32_t shared_;
};

}  // namespace grid
