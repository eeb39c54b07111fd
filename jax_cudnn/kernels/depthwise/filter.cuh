// Computes a tile of y from x, or a tile of dx from dy.
#pragma once

#include "depthwise/patch.cuh"

class Filter {
 public:
  explicit Filter(const Arguments& arguments) : arguments_(arguments) {}

  void Start(int channel) {
    if constexpr (kHasBias) {
      const Element* biases = static_cast<Element*>(arguments_.bias);
      const auto bias = Target::Values::Load(biases + channel / kSummands);
#pragma unroll
      for (int v = 0; v < kWidth; ++v) starts_[v] = bias[v];
    }
#pragma unroll 1
    for (int turn = 0; turn < kTurns; ++turn) {
      LoadWeights(channel + turn * kVector);
      if constexpr (kSkipsTaps) StartFromNanWeights();
    }
  }

  void Run(const Tile& tile) {
    float sums[kTargets][kWidth];
#pragma unroll
    for (int n = 0; n < kTargets; ++n) Copy<kWidth>(starts_, sums[n]);
    Tile part = tile;
#pragma unroll 1
    for (int turn = 0; turn < kTurns; ++turn, part.channel += kVector) {
      if constexpr (kTurns > 1) LoadWeights(part.channel);
      const Source source(arguments_, kIsForward ? arguments_.x : arguments_.dy, part);
      source.Sweep([&](int row, int column, auto values) {
#pragma unroll
        for (int n = 0; n < kTargets; ++n) {
          const int tap = Tap(row, column, n / Target::kColumns, n % Target::kColumns);
          if (tap < 0) continue;
#pragma unroll
          for (int v = 0; v < kVector; ++v)
            sums[n][v % kWidth] += weights_[tap][v] * Channel(values, v);
        }
      });
    }
    if constexpr (kHasResidual) {
      Target(arguments_, arguments_.residual, tile).Sweep([&](int row, int column, auto values) {
#pragma unroll
        for (int v = 0; v < kWidth; ++v) sums[row * Target::kColumns + column][v] += values[v];
      });
    }
    const Target target(arguments_, kIsForward ? arguments_.y : arguments_.dx, tile);
#pragma unroll
    for (int n = 0; n < kTargets; ++n)
      target.Store(n / Target::kColumns, n % Target::kColumns, Finish(sums[n]), Finish(starts_));
  }

 private:
  static constexpr bool kIsForward = kForm.finds_y, kHasBias = kForm.has_bias,
                        kHasResidual = kForm.has_residual, kHasRelu = kForm.has_relu;
  static constexpr bool kSkipsTaps = !kIsForward && kForm.rows.stride * kForm.columns.stride > 1;
  using Source = Conditional<kIsForward, InputsRead, OutputsRead>;
  using Target = Conditional<kIsForward, OwnOutputs, OwnInputs>;
  static constexpr int kSummands = kForm.Summands(), kTurns = kForm.Turns();
  static constexpr int kTargets = Target::kRows * Target::kColumns, kWidth = Target::kWidth;

  void LoadWeights(int channel) {
    const Element* w = static_cast<Element*>(arguments_.w) + channel;
#pragma unroll
    for (int tap = 0; tap < kTaps; ++tap) {
      const auto loaded = Pack<Element, kVector>::Load(w + tap * kChannels);
#pragma unroll
      for (int v = 0; v < kVector; ++v) weights_[tap][v] = loaded[v];
    }
  }

  // `jax.lax` spreads dy out with zeros, so that a NaN in any tap reaches the whole channel.
  void StartFromNanWeights() {
#pragma unroll
    for (int n = 0; n < kTaps * kVector; ++n) {
      const float weight = weights_[n / kVector][n % kVector];
      starts_[n % kWidth] = weight == weight ? starts_[n % kWidth] : weight;
    }
  }

  static int Tap(int source_row, int source_column, int target_row, int target_column) {
    source_row += Source::kFirstRow, source_column += Source::kFirstColumn;
    target_row += Target::kFirstRow, target_column += Target::kFirstColumn;
    return kIsForward ? TapBetween(source_row, source_column, target_row, target_column)
                      : TapBetween(target_row, target_column, source_row, source_column);
  }

  // A NaN passes the ReLU.
  static Target::Values Finish(const float* sums) {
    return Target::Values::Of([&](int v) { return kHasRelu && sums[v] < 0 ? 0.f : sums[v]; });
  }

  const Arguments& arguments_;
  float weights_[kTaps][kVector], starts_[kWidth] = {};
};
