// Adds up the crews' shares of dw, always in the same order.
#pragma once

#include "common/pack.cuh"
#include "depthwise/form.h"

extern "C" __global__ void __launch_bounds__(Shares::kLanes* Shares::kTeams)
    JC_KERNEL_NAME(const __grid_constant__ Shares given) {
  __shared__ float sums[Shares::kTeams][Shares::kLanes];
  const int lane = threadIdx.x % Shares::kLanes, team = threadIdx.x / Shares::kLanes;
  const int index = blockIdx.x * Shares::kLanes + lane;
  const bool in_bounds = index < given.size;
  float sum = 0;
#pragma unroll 8
  for (int n = team; n < (in_bounds ? given.count : 0); n += Shares::kTeams)
    sum += given.shares[int64_t{n} * given.size + index];
  sums[team][lane] = sum;
  __syncthreads();
  if (team > 0) return;
  for (int other = 1; other < Shares::kTeams; ++other) sum += sums[other][lane];
  Pack<Element, 1>::Of([&](int) {
    return sum;
  }).StoreIf(in_bounds, static_cast<Element*>(given.dw) + index);
}
