// The tensor cores want both operands with the rows last, and these arrays have them first.
// So two warpgroups transpose the factors on their way to shared memory, and two others read the
// gates' gradients from there into registers and multiply.
//
// The generated source must first define `kColumns` and `Element`. It needs Hopper.
#pragma once

#include "common/barrier.cuh"
#include "common/pack.cuh"
#include "common/warpgroup.cuh"

namespace gradients {

constexpr int kQuads = kColumns / 4, kFillers = 2, kMultiplyingThreads = 256;

constexpr int kWordRows = 4 / sizeof(Element), kPieceRows = 4 * kWordRows;
constexpr int kSlabRows = kSlabBytes / sizeof(Element), kWarpRows = kSlabRows / 4;
constexpr int kGateRowBytes = kPaddedGates * sizeof(Element);

using Sums = warpgroup::Sums<Conditional<kWordRows == 1, Tf32, Element>, kColumns>;

// A word of one column, from as many rows as it takes.
template <int N>
uint32_t WordOf(const Pack<Element, N>* rows, int column) {
  if constexpr (kWordRows == 1) return Tf32::Of(rows[0][column]).bits;
  return __byte_perm(rows[0].words[column / 2], rows[kWordRows - 1].words[column / 2],
                     column % 2 ? 0x7632 : 0x5410);
}

inline unsigned Lane() { return threadIdx.x % 32; }

struct Tile {
  explicit Tile(const GradientArguments& arguments) {
    const int gate_tiles = CeilDiv(arguments.gates, kTileGates);
    const unsigned rest = blockIdx.x / arguments.column_tiles;
    first_column = blockIdx.x % arguments.column_tiles * kColumns;
    first_gate = rest % gate_tiles * kTileGates;
    share = rest / gate_tiles, direction = share % arguments.directions;
    first_row = share / arguments.directions * arguments.split_rows;
    rows = IntMin(arguments.split_rows, arguments.rows - first_row);
  }

  int Slabs() const { return CeilDiv(rows, kSlabRows); }

  int first_column, first_gate, first_row, rows, direction;
  int share;  // its index in [S, D]
};

// A column of the tile, as a column of its own factor.
struct Column {
  Column(const GradientArguments& arguments, int column)
      : factor(arguments.factors[column >= arguments.factors[0].width]),
        index(column - (column >= arguments.factors[0].width) * arguments.factors[0].width) {}

  bool Exists() const { return index < factor.width; }

  const GradientArguments::Factor& factor;
  const int index;
};

// The place in shared memory of a slab.
class Buffer {
 public:
  explicit Buffer(unsigned slab) : n_(slab % kGradientBuffers), phase_(slab / kGradientBuffers) {}

  uint32_t Gates() const { return Start() + n_ * kGradientBufferBytes; }
  uint32_t Columns() const { return Gates() + kSlabRows * kGateRowBytes; }

  Barrier Filled() const { return {Start() + kGradientBuffers * kGradientBufferBytes + 16 * n_}; }
  Barrier Emptied() const { return {Filled().address + Barrier::kBytes}; }
  bool IsFull() const { return Filled().TryWait(phase_); }
  void AwaitEmpty() const { Emptied().Wait(phase_ + 1); }  // The first wait passes.

 private:
  static uint32_t Start() { return SharedAddress(&InSharedMemory<char>(0)); }

  const unsigned n_, phase_;
};

// A quad is four neighbouring columns. Its column j goes to the line `j * kQuads + Shuffled(quad)`,
// so that a filler's lanes write to different banks, and a multiplier's end with adjacent quads.
inline unsigned Shuffled(unsigned quad) { return quad / 8 * 8 + quad % 4 * 2 + quad / 4 % 2; }

// The fillers' warpgroups take the slabs in turn. Each thread transposes a quad of its warp's rows.
class Filler {
 public:
  Filler(const GradientArguments& arguments, const Tile& tile)
      : arguments_(arguments), tile_(tile) {
    // A column that doesn't exist reads the first, and its sums are never stored.
    const int wanted = tile.first_column + 4 * Lane();
    const Column column(arguments,
                        Lane() < kQuads && Column(arguments, wanted).Exists() ? wanted : 0);
    const auto& [width, directions, values, _] = column.factor;
    stride_ = width * directions;
    values_ = static_cast<const Element*>(values) + int64_t{tile.first_row} * stride_ +
              tile.direction % directions * width + column.index;
  }

  void Run() const {
#pragma unroll 1
    for (int slab = warpgroup::Index(); slab < tile_.Slabs(); slab += kFillers) {
      Pack<Element, 4> rows[kWarpRows];
#pragma unroll
      for (int n = 0; n < kWarpRows; ++n) {
        const unsigned row = slab * kSlabRows + first_row_ + n;
        rows[n] = Pack<Element, 4>::LoadIf(row < tile_.rows, values_ + uint64_t{row} * stride_);
      }
      Fill(slab, rows);
    }
  }

 private:
  void Fill(int slab, const Pack<Element, 4> (&rows)[kWarpRows]) const {
    const Buffer buffer(slab);
    buffer.AwaitEmpty();
    if (Lane() == 0) CopyGates(slab, buffer);
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const int square = i / 4, j = i % 4;
      const auto word = [&](int n) { return WordOf(rows + kWordRows * (4 * square + n), j); };
      const Pack<Element, kPieceRows> piece = {{word(0), word(1), word(2), word(3)}};
      const unsigned offset =
          warpgroup::Offset(j * kQuads + Shuffled(Lane()), first_row_ / kPieceRows + square);
      if (Lane() < kQuads) piece.StoreShared(buffer.Columns() + offset);
    }
    warpgroup::FinishWriting();
    buffer.Filled().Arrive();
  }

  // Has the copy engine fetch the warp's rows. Past the last it fetches that one again, which meets
  // factors of 0.
  void CopyGates(int slab, const Buffer& buffer) const {
    const int last = tile_.rows - 1 - slab * kSlabRows;
    const int bytes = sizeof(Element) * IntMin(kTileGates, arguments_.gates - tile_.first_gate);
    const int stride = arguments_.directions * arguments_.gates;
    const Element* const first = static_cast<const Element*>(arguments_.dgates) +
                                 int64_t{tile_.first_row + slab * kSlabRows} * stride +
                                 tile_.direction * arguments_.gates + tile_.first_gate;
    const uint32_t barrier = buffer.Filled().address;
    if (first_row_ == 0)
      asm volatile("mbarrier.expect_tx.shared::cta.b64 [%0], %1;" ::"r"(barrier),
                   "r"(kSlabRows * bytes));
#pragma unroll
    for (int row = first_row_; row < first_row_ + kWarpRows; ++row) {
      asm volatile(
          "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, "
          "[%3];" ::"r"(buffer.Gates() + row * kGateRowBytes),
          "l"(first + IntMin(row, last) * stride), "r"(bytes), "r"(barrier)
          : "memory");
    }
  }

  const GradientArguments& arguments_;
  const Tile& tile_;
  const int first_row_ = __shfl_sync(~0u, threadIdx.x / 32 % 4 * kWarpRows, 0);  // in a slab
  const Element* values_;
  unsigned stride_;
};

// Each warp has 32 gates, in two `Sums`.
class Multiplier {
 public:
  Multiplier(const GradientArguments& arguments, const Tile& tile)
      : arguments_(arguments), tile_(tile) {}

  void Run() {
    __builtin_assume(tile_.Slabs() > 0);  // or else the compiler runs each product alone
    int tries = 0;
#pragma unroll 1
    for (int slab = 0; slab < tile_.Slabs(); ++slab) {
      sums_[0].Wait(), sums_[1].Wait();
      if (slab > 0) Buffer(slab - 1).Emptied().Arrive();
      const Buffer buffer(slab);
      if (tries < Barrier::kMaxTries) tries = 0;
#pragma unroll 1
      while (!buffer.IsFull() && tries < Barrier::kMaxTries) ++tries;
      Multiply(buffer);
    }
    sums_[0].Wait(), sums_[1].Wait();
    Store();
    // A trap within the loop would keep the compiler from using the registers that this warp took.
    if (tries == Barrier::kMaxTries) __trap();
  }

 private:
  static unsigned FirstGate(int n) { return threadIdx.x % kMultiplyingThreads / 32 * 32 + 16 * n; }

  // The gate that is the lane's upper or lower row. In float32 one load serves both.
  static unsigned Gate(int n, int half) {
    return FirstGate(n) + (kWordRows == 1 ? Lane() / 4 * 2 + half : Lane() / 4 + 8 * half);
  }

  static void LoadRun(uint32_t gates, int n, uint4 (&run)[2]) {
    if constexpr (kWordRows == 1) {
      const uint32_t own = gates + Lane() % 4 * kGateRowBytes + 4 * Gate(n, 0);
      Pack<Element, 2> pairs[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) pairs[i] = pairs[i].LoadShared(own + 4 * i * kGateRowBytes);
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const auto word = [&](int i) { return WordOf(pairs + i, half); };
        run[half] = {word(0), word(1), word(2), word(3)};
      }
    } else {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(run[half].x), "=r"(run[half].y), "=r"(run[half].z), "=r"(run[half].w)
                     : "r"(gates + Lane() * kGateRowBytes + 2 * (FirstGate(n) + 8 * half)));
      }
    }
  }

  void Multiply(const Buffer& buffer) {
    warpgroup::Left left[2];
#pragma unroll
    for (int i = 0; i < 4; ++i)
      LoadRun(buffer.Gates() + i % 2 * kSlabRows / 2 * kGateRowBytes, i / 2, left[i / 2][i % 2]);
    warpgroup::Settle(left[0]), warpgroup::Settle(left[1]);
    sums_[0].Add(left[0], buffer.Columns()), sums_[1].Add(left[1], buffer.Columns());
  }

  void Store() const {
#pragma unroll
    for (int i = 0; i < kQuads / 4; ++i) {
      const Column column(arguments_, tile_.first_column + 4 * (4 * i + Lane() % 4));
#pragma unroll
      for (int n = 0; n < 4; ++n) {
        const int gate = tile_.first_gate + Gate(n / 2, n % 2);
        const int64_t row = int64_t{tile_.share} * arguments_.gates + gate;
        const auto quad = Pack<float, 4>::Of([&](int j) {
          return sums_[n / 2].values[4 * (j * kQuads / 8 + i / 2) + n % 2 * 2 + i % 2];
        });
        quad.StoreIf(column.Exists() && gate < arguments_.gates,
                     column.factor.gradients + row * column.factor.width + column.index);
      }
    }
  }

  const GradientArguments& arguments_;
  const Tile& tile_;
  Sums sums_[2];
};

}  // namespace gradients

extern "C" __global__ void __launch_bounds__(kGradientThreads, 1)
    JC_KERNEL_NAME(const __grid_constant__ GradientArguments arguments) {
  using namespace gradients;
  const Tile tile(arguments);
  if (threadIdx.x < kGradientBuffers) {
    Buffer(threadIdx.x).Filled().Init(warpgroup::kThreads);
    Buffer(threadIdx.x).Emptied().Init(kMultiplyingThreads);
    warpgroup::FinishWriting();  // The copy engine must see the barriers.
  }
  __syncthreads();
  if (warpgroup::Index() < kFillers) {
    asm volatile("setmaxnreg.dec.sync.aligned.u32 64;");
    Filler(arguments, tile).Run();
  } else {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 192;");
    Multiplier(arguments, tile).Run();
  }
}
