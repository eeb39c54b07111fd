// Splits a block into cell warps and matmul warps, and runs each kind's loop over the steps.
#pragma once

#include "recurrence/relay.cuh"
#include "recurrence/roles.cuh"
#include "recurrence/stages.cuh"

template <bool kStreams, template <int> class Multiplier>
void MultiplyAll(const Arguments& arguments, Series<Multiplier, kMatmuls>& multipliers) {
  for (int step = 0; step < arguments.steps; ++step) {
    ForEach<0, kMatmuls>([&]<int n> {
      constexpr int k = kLayer.is_backward ? kMatmuls - 1 - n : n;
      if (kMatmuls > 1 && Multiplier<k>::IsIdle()) return;
      // Streaming is rare, and in a grid a copy for each group takes seconds to compile.
#pragma unroll(kStreams&& kTiling.exchange == Exchange::kGrid ? 1 : kGroups)
      for (int group = 0; group < kGroups; ++group)
        multipliers.template Get<k>().template Multiply<kStreams>(group, step);
    });
  }
}

// Inlined, this slows the usual loop's start by up to 10 microseconds. A grid's backward pass loses
// more by the call, and only Hopper was timed.
constexpr bool kStreamsInACall =
    __CUDA_ARCH__ == 900 && (kTiling.exchange == Exchange::kCluster || !kLayer.is_backward);

template <template <int> class Multiplier>
__noinline__ void StreamAll(const Arguments& arguments) {
  Series<Multiplier, kMatmuls> multipliers(arguments);
  MultiplyAll<true>(arguments, multipliers);
}

template <template <int> class Multiplier>
void RunMatmuls(const Arguments& arguments) {
  bool is_idle = true;
  ForEach<0, kMatmuls>([&]<int k> {
    static_assert(role::Multiplier<Multiplier<k>>);
    is_idle &= Multiplier<k>::IsIdle();
  });
  if (is_idle) return;
  Series<Multiplier, kMatmuls> multipliers(arguments);
  if constexpr (kIsScaled) {
    // Streaming has its own loop, so that it takes no registers from the usual one.
    bool streams = false;
    ForEach<0, kMatmuls>([&]<int k> { streams |= multipliers.template Get<k>().IsStreamed(); });
    if constexpr (kStreamsInACall) {
      if (streams) return StreamAll<Multiplier>(arguments);
    } else {
      if (streams) return MultiplyAll<true>(arguments, multipliers);
    }
  }
  MultiplyAll<false>(arguments, multipliers);
}

// Each link is built from the arguments, the thread's place, and `more`.
template <template <typename> class Cells, template <int> class Link,
          template <int> class Multiplier, template <int> class Totals, typename... More>
void RunWarps(const Arguments& arguments, Relay& relay, More&... more) {
  if (threadIdx.x >= kCellThreads) return RunMatmuls<Multiplier>(arguments);
  const Place at(arguments);
  using Links = StagesWith<Link, Totals>::Links;
  static_assert(role::Cells<Cells<Links>, const Arguments, const Place, Links, Relay>);
  Links links(arguments, at, more...);
  Cells<Links>(arguments, at, links, relay).Run();
}
