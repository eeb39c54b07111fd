// The part of an image that a thread reads or writes for one tile.
#pragma once

#include "common/pack.cuh"
#include "depthwise/form.h"

constexpr int kVector = kForm.vector, kChannels = kForm.Channels(), kTaps = kForm.Taps();
constexpr int kRowStep = kForm.rows.Step(), kColumnStep = kForm.columns.Step();

// A single value is broadcast to all of a vector's channels.
template <int kCount>
float Channel(const Pack<Element, kCount>& values, int v) {
  return values[v % kCount];
}

struct Tile {
  Tile(const Arguments& arguments, unsigned index, int channel) : channel(channel) {
    const unsigned strip = index / arguments.tiles.columns;
    example = strip / arguments.tiles.rows;
    row = Origin<kForm.rows>(strip - example * arguments.tiles.rows);
    column = Origin<kForm.columns>(index - strip * arguments.tiles.columns);
  }

  template <Axis kAxis>
  static unsigned Origin(unsigned n) {
    constexpr unsigned kPhases = kAxis.Phases(), kSpan = kPhases * kAxis.tile;
    return n / kPhases * kSpan + n % kPhases;
  }

  unsigned example, row, column;  // of its first output
  int channel;                    // of the weights
};

// A rectangle of an image, indexed from its corner. Positions outside the image read as zeros, and
// are not written.
template <bool kIsInput, Range kRowRange, Range kColumnRange>
class Patch {
 public:
  static constexpr int kFirstRow = kRowRange.first, kRows = kRowRange.count;
  static constexpr int kFirstColumn = kColumnRange.first, kColumns = kColumnRange.count;
  static constexpr int kOwnChannels = kIsInput ? kForm.x_channels : kForm.y_channels;
  static constexpr int kWidth = kOwnChannels == kChannels ? kVector : 1;
  using Values = Pack<Element, kWidth>;

  Patch(const Arguments& arguments, void* image, const Tile& tile)
      : size_(kIsInput ? arguments.inputs : arguments.outputs) {
    const int64_t top = Start<kForm.rows, kFirstRow>(tile.row);
    const int64_t left = Start<kForm.columns, kFirstColumn>(tile.column);
    const int64_t position = (int64_t{tile.example} * size_.rows + top) * size_.columns + left;
    corner_ = static_cast<Element*>(image) + position * kOwnChannels +
              tile.channel / (kChannels / kOwnChannels);
    top_ = top, left_ = left;
  }

  bool Has(int row, int column) const { return Holds(row * kRowSpacing, column * kColumnSpacing); }

  Values Load(int row, int column) const {
    return Values::LoadIf(Has(row, column), At(row * kRowSpacing, column * kColumnSpacing));
  }

  // `blank` goes to the inputs just after this one that no window reads.
  void Store(int row, int column, Values values, Values blank) const {
    constexpr int kRowGap = kIsInput ? kForm.rows.Gap() : 1;
    constexpr int kColumnGap = kIsInput ? kForm.columns.Gap() : 1;
#pragma unroll
    for (int n = 0; n < kRowGap * kColumnGap; ++n) {
      const int down = row * kRowSpacing + n / kColumnGap;
      const int across = column * kColumnSpacing + n % kColumnGap;
      (n == 0 ? values : blank).StoreIf(Holds(down, across), At(down, across));
    }
  }

  // Calls `use(row, column, values)` for each position in order. The compiler moves the loads as
  // far ahead as the registers allow.
  template <typename Use>
  void Sweep(Use use) const {
    ForEach<0, kRows>([&]<int kRow>() {  // as one loop, a large patch would not be unrolled
#pragma unroll
      for (int column = 0; column < kColumns; ++column) use(kRow, column, Load(kRow, column));
    });
  }

 private:
  static constexpr int kRowSpacing = kIsInput ? kForm.rows.dilation : kForm.rows.Phases();
  static constexpr int kColumnSpacing = kIsInput ? kForm.columns.dilation : kForm.columns.Phases();

  template <Axis kAxis, int kFirst>
  static int64_t Start(int64_t origin) {
    constexpr int64_t kScale = kIsInput ? kAxis.stride : 1;
    constexpr int64_t kOffset =
        kIsInput ? kFirst * kAxis.dilation - kAxis.before : kFirst * kAxis.Phases();
    return origin * kScale + kOffset;
  }

  // A negative position wraps around to a huge one, so one comparison checks both ends.
  bool Holds(int down, int across) const {
    return left_ + across < (top_ + down < size_.rows ? size_.columns : 0);
  }

  Element* At(int64_t down, int64_t across) const {
    return corner_ + down * kOwnChannels * size_.columns + across * kOwnChannels;
  }

  Extent size_;
  Element* corner_;
  unsigned top_, left_;
};

using InputsRead = Patch<true, kForm.rows.InputsRead(), kForm.columns.InputsRead()>;
using OwnInputs = Patch<true, kForm.rows.OwnInputs(), kForm.columns.OwnInputs()>;
using OutputsRead = Patch<false, kForm.rows.OutputsRead(), kForm.columns.OutputsRead()>;
using OwnOutputs = Patch<false, kForm.rows.OwnOutputs(), kForm.columns.OwnOutputs()>;

// The tap that joins an input to an output, both counted as in `Axis`. It is negative if none does.
inline int TapBetween(int input_row, int input_column, int output_row, int output_column) {
  constexpr int kHeight = kForm.rows.window, kWidth = kForm.columns.window;
  const int down = input_row - output_row * kRowStep;
  const int across = input_column - output_column * kColumnStep;
  return 0 <= down && down < kHeight && 0 <= across && across < kWidth ? down * kWidth + across
                                                                       : -1;
}
