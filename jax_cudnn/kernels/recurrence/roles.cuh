// A block's two kinds of warp. The source has defined `Cells`, for one pass, and an exchange gives
// these two for each product:
//
//   Link<k>        A cell thread's end. `Publish(group, step, operand)` sends `operand(plane, u)`
//                  for its units, and `Collect(group, step, take)` waits for the product and calls
//                  `take(plane, u, result)`. Each is called once for each group of each step.
//   Multiplier<k>  A product warp's end, which holds weights. `Multiply<kStreams>(group, step)`
//                  answers, and `IsStreamed()` says which of its two forms the weights need.
#pragma once

#include "recurrence/stages.cuh"

template <bool kStreams, template <int> class Multiplier>
void MultiplyAll(const Arguments& arguments, Series<Multiplier, kProducts>& multipliers) {
  for (int step = 0; step < arguments.steps; ++step) {
    ForEach<0, kProducts>([&]<int n> {
      constexpr int k = kLayer.is_backward ? kProducts - 1 - n : n;
      if (kProducts > 1 && Multiplier<k>::IsIdle()) return;
#pragma unroll
      for (int group = 0; group < kGroups; ++group)
        multipliers.template Get<k>().template Multiply<kStreams>(group, step);
    });
  }
}

template <template <int> class Multiplier>
void RunProducts(const Arguments& arguments) {
  bool is_idle = true;
  ForEach<0, kProducts>([&]<int k> { is_idle &= Multiplier<k>::IsIdle(); });
  if (is_idle) return;
  Series<Multiplier, kProducts> multipliers(arguments);
  if constexpr (kIsScaled) {
    // A loop of its own costs the usual one no registers.
    bool streams = false;
    ForEach<0, kProducts>([&]<int k> { streams |= multipliers.template Get<k>().IsStreamed(); });
    if (streams) return MultiplyAll<true>(arguments, multipliers);
  }
  MultiplyAll<false>(arguments, multipliers);
}

// Each link is made from the arguments, the thread's place, and `more`.
template <template <int> class Link, template <int> class Multiplier, typename... More>
void RunRoles(const Arguments& arguments, More&... more) {
  if (threadIdx.x >= kCellThreads) return RunProducts<Multiplier>(arguments);
  const Place at(arguments);
  using Links = StagesWith<Link>::Links;
  Links links(arguments, at, more...);
  Cells<Links>(arguments, at, links).Run();
}
