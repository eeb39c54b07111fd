// The gradients of one or two matrices that feed the same gates, as one matmul over all rows.
#pragma once

#include "recurrence/tiling.h"

namespace jax_cudnn::recurrence {

// A block's tile has this many gates, and up to this many columns. It takes the rows in slabs.
constexpr int kTileGates = 256, kMaxTileColumns = 128, kGradientBuffers = 4;
constexpr int kGradientThreads = 512;
// A slab has this many bytes of each gate and column. The extra gates move each row to other banks.
constexpr int kSlabBytes = 128, kPaddedGates = kTileGates + 8;
constexpr int kGradientBufferBytes = kSlabBytes * (kPaddedGates + kMaxTileColumns);
constexpr int kGradientSharedBytes = kGradientBuffers * (kGradientBufferBytes + 16);

// The shapes are for R rows, D directions, G gates, and S splits of the rows.
struct GradientArguments {
  int rows, directions, gates;
  int split_rows, column_tiles;
  const void* dgates;  // [R, D, G]
  // Their columns are numbered one after the other. An unused one has no width.
  struct Factor {
    int width, directions;  // 1 if all directions have the same values
    const void* values;     // [R, directions, width]
    float* gradients;       // [S, D, G, width]
  } factors[2];
};

}  // namespace jax_cudnn::recurrence
