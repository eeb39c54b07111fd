// The parameter of a tiled or generic scan's kernel. The handler and the kernel both read this
// file.
#pragma once

namespace jax_cudnn::tiled {

constexpr int kMaxGroupAxes = 5, kMaxArrays = 200;

// Its axes are the groups with time among them, then the units, and then the row. A stride is in
// bytes, and is 0 along an axis that the array lacks.
struct Address {
  char* data;
  long long time_stride, group_strides[kMaxGroupAxes];
};

template <int kArrays>
struct ArgumentsOf {
  int steps, chunk_steps, chunks;
  unsigned groups[kMaxGroupAxes];
  Address arrays[kArrays];  // the operands, and then the results
};

using Arguments = ArgumentsOf<60>;

}  // namespace jax_cudnn::tiled
