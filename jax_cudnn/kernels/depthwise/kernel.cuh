// Every pass of a depthwise convolution. A thread keeps its channels, and goes from tile to tile.
#pragma once

#include "depthwise/filter.cuh"
#include "depthwise/gradient.cuh"

constexpr bool kFilters = kForm.finds_y || kForm.finds_dx, kFindsDw = kForm.finds_dw;

extern "C" __global__ void __launch_bounds__(kForm.Threads(), kForm.blocks)
    JC_KERNEL_NAME(const __grid_constant__ Arguments arguments) {
  constexpr unsigned kSlabs = kForm.Slabs(), kLanes = kForm.lanes, kTeams = kForm.teams;
  constexpr int kThreadChannels = kVector * kForm.Turns();
  const unsigned slab = blockIdx.x % kSlabs, crew = blockIdx.x / kSlabs;
  const int channel = (slab * kLanes + threadIdx.x % kLanes) * kThreadChannels;
  const auto for_each_tile = [&](auto visit) {
    const unsigned first = crew * kTeams + threadIdx.x / kLanes, step = gridDim.x / kSlabs * kTeams;
#pragma unroll 1
    for (unsigned n = first; n < arguments.all_tiles; n += step) visit(Tile(arguments, n, channel));
  };

  Gradient gradient(arguments);
  if (channel < kChannels) {
    Filter filter(arguments);
    if constexpr (kFilters) filter.Start(channel);
    // Both gradients read the same part of dy, so the second finds it in the cache.
    for_each_tile([&](const Tile& tile) {
      if constexpr (kFindsDw) gradient.Add(tile);
      if constexpr (kFilters) filter.Run(tile);
    });
    if constexpr (kFindsDw) gradient.RecomputeNans(for_each_tile);
  }
  if constexpr (kFindsDw) gradient.WriteShare(crew, slab);
}
