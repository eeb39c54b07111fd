// A thread's part of dw, which it keeps in registers over all its tiles.
#pragma once

#include "depthwise/patch.cuh"

class Gradient {
 public:
  explicit Gradient(const Arguments& arguments) : arguments_(arguments) {}

  void Add(const Tile& tile) {
    OwnOutputs::Values dy[kOutputs];
    OwnOutputs(arguments_, arguments_.dy, tile).Sweep([&](int row, int column, auto values) {
      dy[row * OwnOutputs::kColumns + column] = values;
    });
    InputsRead(arguments_, arguments_.x, tile).Sweep([&](int row, int column, auto x) {
#pragma unroll
      for (int n = 0; n < kOutputs; ++n) {
        const int r = n / OwnOutputs::kColumns, c = n % OwnOutputs::kColumns;
        if (const int tap = TapBetween(row, column, r, c); tap >= 0) {
#pragma unroll
          for (int v = 0; v < kVector; ++v) sums_[tap][v] += Channel(x, v) * Channel(dy[n], v);
        }
      }
    });
  }

  // Where a tile overhangs dy, `Add` multiplies x by zeros, which may carry a NaN or an infinity to
  // a tap that never meets it. Guarding each multiplication would slow every call, so a tap that
  // has come out as NaN is instead computed again with bounds checks.
  template <typename ForEachTile>
  void RecomputeNans(ForEachTile for_each_tile) {
    float probe = 0;
#pragma unroll
    for (int n = 0; n < kTaps * kVector; ++n) probe += sums_[n / kVector][n % kVector];
    if (probe == probe) return;
#pragma unroll 1
    for (int tap = 0; tap < kTaps; ++tap) {
      float sums[kVector] = {};
      for_each_tile([&](const Tile& tile) { AddWithBoundsChecks(tile, tap, sums); });
#pragma unroll
      for (int n = 0; n < kTaps * kVector; ++n) {
        float& sum = sums_[n / kVector][n % kVector];
        sum = n / kVector == tap && sum != sum ? sums[n % kVector] : sum;
      }
    }
  }

  // Adds up the block's teams, a few taps at a time. All its threads must call this.
  void WriteShare(int crew, int slab) const {
    constexpr int kTeams = kForm.teams, kThreads = kForm.Threads(), kSlab = kForm.lanes * kVector;
    constexpr int kTapsThatFit = DivideUp(2048, kTeams * kSlab),
                  kBatch = kTapsThatFit < kTaps ? kTapsThatFit : kTaps;
    __shared__ float staged[kBatch][kTeams * kSlab];
    float* share = arguments_.shares + int64_t{crew} * kTaps * kChannels + slab * kSlab;
#pragma unroll
    for (int first = 0; first < kTaps; first += kBatch) {
      const int taps = kTaps - first < kBatch ? kTaps - first : kBatch;
#pragma unroll
      for (int n = 0; n < kBatch * kVector; ++n) {
        const int tap = n / kVector, v = n % kVector;
        if (tap < taps) staged[tap][threadIdx.x * kVector + v] = sums_[first + tap][v];
      }
      __syncthreads();
#pragma unroll 1
      for (int n = threadIdx.x; n < taps * kSlab; n += kThreads) {
        const int tap = n / kSlab, channel = n % kSlab;
        float sum = 0;
#pragma unroll 8
        for (int team = 0; team < kTeams; ++team) sum += staged[tap][team * kSlab + channel];
        if (slab * kSlab + channel < kChannels) share[(first + tap) * kChannels + channel] = sum;
      }
      __syncthreads();
    }
  }

 private:
  static constexpr int kOutputs = OwnOutputs::kRows * OwnOutputs::kColumns;

  void AddWithBoundsChecks(const Tile& tile, int tap, float* sums) const {
    constexpr int kWidth = kForm.columns.window;
    const InputsRead inputs(arguments_, arguments_.x, tile);
    const OwnOutputs outputs(arguments_, arguments_.dy, tile);
#pragma unroll 1
    for (int n = 0; n < kOutputs; ++n) {
      const int r = n / OwnOutputs::kColumns, c = n % OwnOutputs::kColumns;
      if (!outputs.Has(r, c)) continue;
      const auto x = inputs.Load(r * kRowStep + tap / kWidth, c * kColumnStep + tap % kWidth);
      const auto dy = outputs.Load(r, c);
#pragma unroll
      for (int v = 0; v < kVector; ++v) sums[v] += Channel(x, v) * Channel(dy, v);
    }
  }

  const Arguments& arguments_;
  float sums_[kTaps][kVector] = {};
};
