// What a depthwise kernel is compiled for, and what it is launched with. The host shares this.
#pragma once

namespace jax_cudnn::depthwise {

constexpr long long DivideDown(long long a, long long b) { return (a < 0 ? a - b + 1 : a) / b; }
constexpr long long DivideUp(long long a, long long b) { return DivideDown(a + b - 1, b); }
constexpr int CommonFactor(int a, int b) { return b == 0 ? a : CommonFactor(b, a % b); }

struct Range {
  int first, count;

  constexpr int Last() const { return first + count - 1; }
};

// A tile's outputs lie `Phases()` apart and its inputs `dilation` apart, so that its window is
// dense. From the tile's first output, `origin`:
//   its output j is at  origin + j * Phases(),
//   its input i is at   origin * stride - before + i * dilation,
// and tap i - j * Step() joins the two.
struct Axis {
  int window, stride, dilation, before;
  int tile;  // outputs

  // The spacing of the inputs that some window reads. Those in between are never read.
  constexpr int Gap() const { return CommonFactor(stride, dilation); }
  constexpr int Phases() const { return dilation / Gap(); }
  constexpr int Step() const { return stride / Gap(); }

  constexpr Range OwnOutputs() const { return {0, tile}; }
  constexpr Range InputsRead() const { return {0, (tile - 1) * Step() + window}; }
  // The inputs whose gradients the tile computes. They start as late as they can, without leaving
  // any input before the first tiles.
  constexpr Range OwnInputs() const {
    const int slack = before + dilation - Gap() - (Phases() - 1) * stride;
    return {int(DivideDown(slack, dilation)), tile * Step()};
  }
  constexpr Range OutputsRead() const {
    const int first = DivideUp(OwnInputs().first - window + 1, Step());
    return {first, int(DivideDown(OwnInputs().Last(), Step())) - first + 1};
  }

  constexpr long long TilesOverOutputs(long long outputs) const {
    return DivideUp(outputs, tile * Phases()) * Phases();
  }
  constexpr long long TilesOverInputs(long long inputs) const {
    return TilesOverOutputs(DivideUp(inputs + before - OwnInputs().first * dilation, stride));
  }
};

// Each channel of the weights joins a channel of x to one of y. If x or y has fewer channels,
// neighbouring weights share one.
struct Form {
  Axis rows, columns;
  int x_channels, y_channels;
  // A thread takes `vector` channels of one tile at a time. A block has `teams` of `lanes` threads,
  // and each team has tiles of its own.
  int vector, lanes, teams;
  int blocks;  // This many must fit in a multiprocessor, which limits the registers.
  bool finds_y, finds_dx, finds_dw;
  bool has_bias, has_residual, has_relu;

  constexpr int Taps() const { return rows.window * columns.window; }
  constexpr int Threads() const { return lanes * teams; }
  constexpr int Channels() const { return x_channels < y_channels ? y_channels : x_channels; }
  // How many channels of the weights add up to one of y or of dx.
  constexpr int Summands() const {
    return finds_y ? Channels() / y_channels : finds_dx ? Channels() / x_channels : 1;
  }
  // One thread adds up all of those, in this many turns of one vector each.
  constexpr int Turns() const { return DivideUp(Summands(), vector); }
  // The number of blocks that together cover the channels. Such a set of blocks is a crew.
  constexpr int Slabs() const { return DivideUp(Channels() / (vector * Turns()), lanes); }

  constexpr long long Tiles(Axis axis, long long inputs, long long outputs) const {
    const long long for_dx = finds_dx ? axis.TilesOverInputs(inputs) : 0;
    const long long for_others = finds_y || finds_dw ? axis.TilesOverOutputs(outputs) : 0;
    return for_dx < for_others ? for_others : for_dx;
  }
};

struct Extent {
  unsigned rows, columns;
};

// Images are [batch, rows, columns, channels], and weights are [taps, channels].
struct Arguments {
  void *x, *w, *bias, *residual, *y, *dy, *dx;
  float* shares;  // of dw, one for each crew
  Extent inputs, outputs, tiles;
  unsigned all_tiles;
};

// The arguments of the kernel that adds up the shares.
struct Shares {
  static constexpr int kLanes = 16, kTeams = 16;

  const float* shares;
  void* dw;
  int count, size;
};

}  // namespace jax_cudnn::depthwise
