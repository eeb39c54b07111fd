// The tilings that are compiled.
#pragma once

#include "fused/backward.cuh"
#include "fused/forward.cuh"

namespace jax_cudnn::fused {

template <typename Pass>
__global__ void __launch_bounds__(kThreads, 1)
    PassKernel(const __grid_constant__ Arguments arguments) {
  extern __shared__ uint4 shared[];
  Pass(arguments, *reinterpret_cast<typename Pass::Shared*>(shared)).Run();
}

template <typename Pass>
Variant::Kernel KernelOf() {
  return {reinterpret_cast<const void*>(PassKernel<Pass>), sizeof(typename Pass::Shared)};
}

template <typename T, typename Cell, int kBlocks, int kThreadUnits, int kGroups>
Variant Tiled(float step_microseconds) {
  using Tiles = Tiling<kBlocks, kThreadUnits, kGroups>;
  return {Tiles::kHidden,
          kBlocks,
          Tiles::kSequences,
          step_microseconds,
          KernelOf<ForwardPass<T, Cell, Tiles>>(),
          KernelOf<BackwardPass<T, Cell, Tiles>>()};
}

// More blocks make a step quicker, and fewer let more sequences run at once.
template <typename T, typename Cell>
std::vector<Variant> VariantsOf() {
  return {
      Tiled<T, Cell, 1, 1, 1>(0.70f),   // hidden 32
      Tiled<T, Cell, 1, 2, 1>(0.85f),   // 64
      Tiled<T, Cell, 4, 1, 1>(1.15f),   // 128
      Tiled<T, Cell, 1, 4, 1>(2.00f),   //
      Tiled<T, Cell, 8, 1, 1>(1.35f),   // 256
      Tiled<T, Cell, 4, 2, 1>(1.80f),   //
      Tiled<T, Cell, 4, 2, 2>(3.10f),   //
      Tiled<T, Cell, 16, 1, 1>(2.40f),  // 512
      Tiled<T, Cell, 16, 1, 2>(3.80f),  //
  };
}

template <typename Cell>
std::vector<Variant> VariantsOf(cudnnDataType_t dtype) {
  return dtype == CUDNN_DATA_HALF       ? VariantsOf<__half, Cell>()
         : dtype == CUDNN_DATA_BFLOAT16 ? VariantsOf<__nv_bfloat16, Cell>()
                                        : VariantsOf<float, Cell>();
}

}  // namespace jax_cudnn::fused
