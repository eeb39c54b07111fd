// A narrow input's matmul, whose results never travel through global memory. The cell warps copy
// the input's rows to shared memory some steps ahead, and the matmul warps multiply them while they
// would wait for the state.
#pragma once

#include "common/barrier.cuh"
#include "recurrence/cluster/tiles.cuh"
#include "recurrence/mma.cuh"

namespace cluster::feed {

constexpr int kInputs = kLayer.feed.inputs, kRuns = kLayer.feed.Runs();
constexpr int kPieceValues = 16 / sizeof(Element), kPieces = kInputs / kPieceValues;  // of a row
using Piece = Pack<Element, kPieceValues>;  // A run has four.

// Its sums join those of the first stage, and its rows are read without waiting for their maker.
static_assert(kInputs == 0 ||
              (Cell::StageAt(0).kind == Stage::kProduct &&
               Cell::StageAt(0).results == Cell::kInputGates && !kLayer.is_chained));

// The rows of the steps take turns in a few slots. The weights come after those.
inline uint32_t PlaceOf(unsigned slot, unsigned run, unsigned sequence, unsigned piece) {
  constexpr int kStart = ClusterLayout{kLayer, kTiling}.SharedBytes(kMatmuls);
  return SharedAddress(&InSharedMemory<char>(kStart)) +
         64 * ((slot * kRuns + run) * kSequences + sequence) + 16 * piece;
}

// A step's rows arrive before the thread publishes the state of the step before. So a matmul warp
// that has waited for one step may read the next one's.
class Copier {
 public:
  Copier(const Arguments& arguments, const Place& at)
      : at_(at),
        steps_(arguments.steps),
        next_(static_cast<const Element*>(arguments.feed_rows) +
              at.own_rows.first / kDirections * kInputs + at.lane * kPieceValues) {
#pragma unroll 1
    for (int step = -kAhead; step < 0; ++step) AfterPublishing(step);
  }

  // It overwrites the rows of the step before, whose sums the thread has collected.
  void AfterPublishing(int step) {
    if (step + kAhead < steps_) Copy((step + kAhead) % unsigned{kFeedSlots});
    asm volatile("cp.async.commit_group; cp.async.wait_group %0;" ::"n"(kAhead - 2) : "memory");
  }

 private:
  static constexpr int kAhead = kFeedSlots - 1;

  void Copy(unsigned slot) {
#pragma unroll
    for (int first = 0; first < 4 * kRuns; first += kSequenceLanes) {
      const unsigned piece = first + at_.lane;
      if (piece >= 4 * kRuns) break;
#pragma unroll
      for (int group = 0; group < kGroups; ++group) {
        warpgroup::CopyAsync(
            PlaceOf(slot, piece / 4, group * kGroupSize + at_.sequence, piece % 4),
            next_ + at_.GroupRows(group) / kDirections * kInputs + first * kPieceValues,
            piece < kPieces && at_.HasSequence(group));
      }
    }
    next_ += at_.own_rows.step / kDirections * kInputs;
  }

  const Place& at_;
  const int steps_;
  const Element* next_;
};

// A warp takes the same rows of tiles as in matmul `k`. An input has no bound, so float32 is not
// scaled to float16. It is multiplied in TF32, or with all its digits if XLA might keep them.
template <int k>
class Weights {
  using Tiles = WarpTiles<k>;
  using Factor = Conditional<sizeof(Element) == 4, Tf32, Element>;
  using Sums = float[Tiles::kWarpRows][2][4];  // each as an `mma` has them
  static constexpr bool kIsExact = kLayer.feed.IsExact();

 public:
  explicit Weights(const Arguments& arguments) {
    if (IsIdle()) return;
#pragma unroll 2
    for (int i = 0; i < Tiles::kWarpRows * kRuns * 2; ++i)
      Keep(arguments, i / 2 / kRuns, i / 2 % kRuns, i % 2);
    __syncwarp();
  }

  // Calls `deliver(row, n, sums)` for each of the warp's rows of tiles and the lane's sequences.
  template <typename Deliver>
  void Multiply(int group, int step, Deliver deliver) const {
    if (IsIdle()) return;
    Sums sums = {};
    const uint32_t rows = PlaceOf(step % unsigned{kFeedSlots}, 0, group * kGroupSize, 0);
    kIsExact ? AddExactly(sums, rows) : Add(sums, rows);
#pragma unroll
    for (int i = 0; i < Tiles::kWarpRows * kLaneSequences; ++i) {
      const int row = i / kLaneSequences, n = i % kLaneSequences;
      deliver(row, n, Pack<float, 4>::Of([&](int j) { return sums[row][j / 2][j % 2 * 2 + n]; }));
    }
  }

 private:
  static bool IsIdle() { return Tiles::IsIdle() || Tiles::Part() > 0; }

  // The left operand of an `mma`: for one of the lane's two pairs of units, and half of a piece.
  static uint32_t Fragment(int row, int run, int pair, int half, unsigned lane = ColumnLane()) {
    return PlaceOf(kFeedSlots, 0, RowLane(), lane) +
           ((Tiles::Row(0) + row) * kRuns + run) * kFeedRunBytes + (2 * pair + half) * 512;
  }

  static Piece Rounded(Piece piece) {
    if constexpr (kIsSame<Factor, Tf32> && !kIsExact) {
#pragma unroll
      for (int i = 0; i < 4; ++i) piece.words[i] = Tf32::Of(piece[i]).bits;
    }
    return piece;
  }

  static void Keep(const Arguments& arguments, int row, int run, int pair) {
    const int own = 32 * Tiles::Row(row) + 4 * RowLane() + 2 * pair, piece = 4 * run + ColumnLane();
    const int unit = BlockInTeam() * kBlockUnits + own % kBlockUnits;
    const int64_t gate = Network(arguments) * Cell::kInputGates + own / kBlockUnits;
    const Element* const from = static_cast<const Element*>(arguments.feed_weights) +
                                (gate * kHidden + unit) * kInputs + piece * kPieceValues;
    const bool exists = unit < kHidden && piece < kPieces;
    const auto [upper] = Rounded(Piece::LoadIf(exists, from));
    const auto [lower] = Rounded(Piece::LoadIf(exists, from + kInputs));
#pragma unroll
    for (int n = 0; n < 4; n += 2) {
      const Piece fragment = {{upper[n], lower[n], upper[n + 1], lower[n + 1]}};
      fragment.StoreShared(Fragment(row, run, pair, n / 2));
    }
  }

  static void Add(Sums& sums, uint32_t rows) {
    const uint32_t own = rows + 64 * (RowLane() * kGroupSize / 8) + 16 * ColumnLane();
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      const auto [b] = Rounded(Piece::LoadShared(own + 64 * kSequences * run));
#pragma unroll
      for (int i = 0; i < 4 * Tiles::kWarpRows; ++i) {
        const int half = i / (2 * Tiles::kWarpRows), row = i / 2 % Tiles::kWarpRows, pair = i % 2;
        const auto [a] = Piece::LoadShared(Fragment(row, run, pair, half));
        Mma<Factor>(sums[row][pair], {a[0], a[1], a[2], a[3]}, b[2 * half], b[2 * half + 1]);
      }
    }
  }

  static void AddExactly(Sums& sums, uint32_t rows) {
#pragma unroll
    for (int i = 0; i < 2 * kPieces; ++i) {
      Pack<float, 2> b[kLaneSequences];
#pragma unroll
      for (int n = 0; n < kLaneSequences; ++n)
        b[n] = Pack<float, 2>::LoadShared(rows + 64 * (Tiles::FirstSequence() + n) + 8 * i);
#pragma unroll
      for (int j = 0; j < 2 * Tiles::kWarpRows; ++j) {
        const auto a = Pack<float, 4>::LoadShared(Fragment(j / 2, 0, j % 2, i % 2, i / 2));
#pragma unroll
        for (int n = 0; n < 4 * kLaneSequences; ++n)
          sums[j / 2][j % 2][n % 2 * 2 + n / 4] += a[n % 4] * b[n / 4][n / 2 % 2];
      }
    }
  }
};

// Takes the place of both where there is no feed.
struct None {
  template <typename... Given>
  explicit None(Given&...) {}
};

}  // namespace cluster::feed
