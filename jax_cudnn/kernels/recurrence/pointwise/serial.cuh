// Each thread steps one unit of one sequence, and waits for nothing but memory.
#pragma once

#include "recurrence/pointwise/step.cuh"

namespace pointwise {

// One run of this many steps is being loaded while the previous run is computed.
constexpr int kRun = IntMin(IntMax(48 / kStepValues, 2), 24);
// More blocks keep the memory busy with their loads alone, and their prefetches would overflow L2.
constexpr int kMaxPrefetchingBlocks = 400;

}  // namespace pointwise

extern "C" __global__ void __launch_bounds__(kCellThreads)
    JC_KERNEL_NAME(const __grid_constant__ Arguments arguments) {
  using namespace pointwise;
  const Place at(arguments);
  if (!at.InBounds(0)) return;
  States states(arguments, at);
  Rows rows(arguments, at);
  Rows::Inputs now[kRun] = {}, next[kRun] = {};
  int left = arguments.steps;
  LoadRun(rows, now, left);
  for (; left >= kRun; left -= kRun) {
    LoadRun(rows, next, left - kRun, gridDim.x <= kMaxPrefetchingBlocks);
#pragma unroll
    for (int i = 0; i < kRun; ++i) Step<true>(rows, now[i], states);
#pragma unroll
    for (int i = 0; i < kRun; ++i) now[i] = next[i];
  }
  // The last few steps share one copy of the code, which keeps the kernel small.
#pragma unroll 1
  for (; left > 0; --left) {
    Step<true>(rows, now[0], states);
#pragma unroll
    for (int i = 1; i < kRun; ++i) now[i - 1] = now[i];
  }
  states.WriteOut(arguments, at);
  WriteOutSums(rows, [](float) { return true; });
}
