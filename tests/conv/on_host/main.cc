// Follows a pass's source. Its arguments are the batch, the sizes of x and y, and the crews. It
// reads the handler's operands, and writes its results.

constexpr auto kPass = JC_KERNEL_NAME;

#undef JC_KERNEL_NAME
#define JC_KERNEL_NAME Total
#include "depthwise/total.cuh"

// Each array has an allocation of its own, for a sanitizer, and starts as NaN.
void* Fresh(size_t bytes) { return memset(malloc(bytes), 0xff, bytes); }

void* Read(bool is_given, size_t bytes) {
  void* array = is_given ? Fresh(bytes) : nullptr;
  if (is_given && fread(array, 1, bytes, stdin) != bytes) abort();
  return array;
}

int main(int, char** words) {
  const auto number = [&](int n) { return unsigned(atoi(words[n])); };
  const unsigned batch = number(1), crews = number(6);
  const Extent in = {number(2), number(3)}, out = {number(4), number(5)};
  const size_t x_bytes = sizeof(Element) * batch * in.rows * in.columns * kForm.x_channels;
  const size_t y_bytes = sizeof(Element) * batch * out.rows * out.columns * kForm.y_channels;
  const size_t w_bytes = sizeof(Element) * kTaps * kChannels;

  Arguments a = {.inputs = in, .outputs = out};
  a.tiles.rows = kForm.Tiles(kForm.rows, in.rows, out.rows);
  a.tiles.columns = kForm.Tiles(kForm.columns, in.columns, out.columns);
  a.all_tiles = batch * a.tiles.rows * a.tiles.columns;
  if (kForm.finds_y) {
    a.x = Read(true, x_bytes), a.w = Read(true, w_bytes);
    a.bias = Read(kForm.has_bias, sizeof(Element) * kForm.y_channels);
    a.residual = Read(kForm.has_residual, y_bytes);
    a.y = Fresh(y_bytes);
  } else {
    a.dy = Read(true, y_bytes), a.w = Read(kForm.finds_dx, w_bytes);
    a.x = Read(kForm.finds_dw, x_bytes);
    a.dx = Fresh(x_bytes);
    a.shares = static_cast<float*>(Fresh(sizeof(float) * crews * kTaps * kChannels));
  }
  Launch<kPass>(crews * kForm.Slabs(), kForm.Threads(), a);
  if (kForm.finds_y) fwrite(a.y, 1, y_bytes, stdout);
  if (kForm.finds_dx) fwrite(a.dx, 1, x_bytes, stdout);
  if (kForm.finds_dw) {
    const Shares shares = {a.shares, Fresh(w_bytes), int(crews), kTaps * kChannels};
    Launch<Total>(DivideUp(shares.size, Shares::kLanes), Shares::kLanes * Shares::kTeams, shares);
    fwrite(shares.dw, 1, w_bytes, stdout);
  }
}
