// A short causal depthwise convolution with SiLU and resets, as Mamba's block has. A thread slides
// a window along one chunk of time, for a few channels. The source defines `kForm` and `Stored`.
#pragma once

#include "common/pack.cuh"
#include "tiled/arguments.h"
#include "tiled/machine.cuh"

using jax_cudnn::tiled::Arguments;

constexpr int kTaps = kForm.taps, kVector = kForm.vector;
constexpr int kBlocks = (kForm.channels / kVector + kForm.threads - 1) / kForm.threads;
constexpr int kAhead = 8;  // the steps whose loads are in flight at once

// The weights' last row is the bias, and so is that of their gradient.
enum { kX, kWeights, kResets, kY, kDy = kY, kDx, kDweights };

template <typename T>
using Vector = Pack<T, kVector>;

class Window {
 public:
  Window(const Arguments& arguments, int channel)
      : arguments_(arguments),
        channel_(channel),
        chunk_(blockIdx.x / kBlocks % arguments.chunks),
        sequence_(blockIdx.x / kBlocks / arguments.chunks),
        first_(chunk_ * arguments.chunk_steps),
        end_(arguments.steps - first_ < arguments.chunk_steps ? arguments.steps
                                                              : first_ + arguments.chunk_steps) {
#pragma unroll
    for (int tap = 0; tap <= kTaps; ++tap) {
      const auto row = Vector<float>::Load(At<float>(kWeights, tap));
#pragma unroll
      for (int v = 0; v < kVector; ++v) weights_[tap][v] = row[v];
    }
  }

  // Going backward, an input's gradient is whole only when its last window has passed.
  void Run() {
    const int stop = end_ + (kForm.is_backward ? kTaps - 1 : 0);
    for (int start = first_ - (kTaps - 1); start < stop; start += kAhead) {
      Vector<Stored> x[kAhead], dy[kAhead];
      int resets[kAhead] = {};
#pragma unroll
      for (int i = 0; i < kAhead; ++i) {
        const int t = start + i;
        const bool is_read = 0 <= t && t < stop && t < arguments_.steps;
        x[i] = Vector<Stored>::LoadIf(is_read, At<Stored>(kX, t));
        if constexpr (kForm.is_backward)
          dy[i] = Vector<Stored>::LoadIf(is_read, At<Stored>(kDy, t));
        // A step that isn't read has zeros, or counts for nothing, so any flag will do for it.
        if constexpr (kForm.has_resets) resets[i] = Sequence(kResets)[is_read ? t : 0];
      }
#pragma unroll
      for (int i = 0; i < kAhead; ++i) Step(start + i, x[i], dy[i], resets[i]);
    }
    if constexpr (kForm.is_backward) {
#pragma unroll
      for (int tap = 0; tap <= kTaps; ++tap) {
        const auto share = Vector<float>::Of([&](int v) { return dweights_[tap][v]; });
        share.StoreIf(true, At<float>(kDweights, chunk_ * (kTaps + 1) + tap));
      }
    }
  }

 private:
  void Step(int t, const Vector<Stored>& x, const Vector<Stored>& dy, bool resets) {
    hidden_ = resets ? kTaps - 1 : hidden_ - 1;
    const bool is_own = first_ <= t && t < end_, is_real = first_ <= t && t < arguments_.steps;
    float results[kVector];
#pragma unroll
    for (int v = 0; v < kVector; ++v) {
      float sum = weights_[kTaps][v];
#pragma unroll
      for (int tap = 0; tap < kTaps; ++tap) {
        // This selects zeros, so that no NaN crosses a reset.
        inputs_[tap][v] = tap == kTaps - 1 ? x[v] : resets ? 0 : inputs_[tap + 1][v];
        sum += weights_[tap][v] * inputs_[tap][v];
      }
      const float gate = kForm.has_silu ? Sigmoid<sizeof(Stored) == 4>(sum) : 1;
      results[v] = sum * gate;
      if constexpr (kForm.is_backward) {
        const float slope = kForm.has_silu ? gate + results[v] * (1 - gate) : 1;
        results[v] = PassBack(v, slope * dy[v], is_own, is_real);
      }
    }
    const int written = t - (kForm.is_backward ? kTaps - 1 : 0);
    Vector<Stored>::Of([&](int v) { return results[v]; })
        .StoreIf(first_ <= written && written < end_,
                 At<Stored>(kForm.is_backward ? kDx : kY, written));
  }

  // Returns the gradient of the window's oldest input.
  float PassBack(int v, float dsum, bool is_own, bool is_real) {
#pragma unroll
    for (int tap = 0; tap < kTaps; ++tap) {
      dinputs_[tap][v] = tap == kTaps - 1 ? 0 : dinputs_[tap + 1][v];
      if (is_real && !(kForm.has_resets && tap < hidden_))
        dinputs_[tap][v] += weights_[tap][v] * dsum;
      if (is_own) dweights_[tap][v] += inputs_[tap][v] * dsum;
    }
    if (is_own) dweights_[kTaps][v] += dsum;
    return dinputs_[0][v];
  }

  unsigned char* Sequence(int array) const {
    const auto& address = arguments_.arrays[array];
    return reinterpret_cast<unsigned char*>(address.data) + sequence_ * address.group_strides[0];
  }

  // This thread's channels in one row of its sequence.
  template <typename T>
  T* At(int array, int64_t row) const {
    return reinterpret_cast<T*>(Sequence(array)) + row * kForm.channels + channel_;
  }

  const Arguments& arguments_;
  const int channel_, chunk_, sequence_, first_, end_;
  int hidden_ = 0;  // the window's first taps, which lie before a reset
  float weights_[kTaps + 1][kVector], dweights_[kTaps + 1][kVector] = {};
  float inputs_[kTaps + 1][kVector] = {}, dinputs_[kTaps + 1][kVector] = {};
};

extern "C" __global__ void __launch_bounds__(kForm.threads)
    JC_KERNEL_NAME(const __grid_constant__ Arguments arguments) {
  const int channel = (blockIdx.x % kBlocks * kForm.threads + threadIdx.x) * kVector;
  if (channel < kForm.channels) Window(arguments, channel).Run();
}
