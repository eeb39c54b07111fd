// The tilings that are compiled.
#pragma once

#include "fused/backward.cuh"
#include "fused/forward.cuh"

namespace jax_cudnn::fused {

template <typename Pass, typename Tiling>
__global__ void __launch_bounds__(kThreads, 1)
    PassKernel(const __grid_constant__ Arguments arguments) {
  extern __shared__ __align__(128) uint4 memory[];
  auto& shared = *reinterpret_cast<typename Pass::Shared*>(memory);
  shared.Open();
  SyncCluster<Tiling::kBlocks>();
  if (threadIdx.x < kCellThreads) {
    Pass(arguments, shared).RunCells();
  } else {
    Pass::RunProducts(arguments, shared);
  }
  SyncCluster<Tiling::kBlocks>();  // a block's shared memory must outlive every send
}

template <typename Pass, typename Tiling>
Variant::Kernel KernelOf(float step_microseconds) {
  return {reinterpret_cast<const void*>(PassKernel<Pass, Tiling>), sizeof(typename Pass::Shared),
          step_microseconds};
}

template <typename T, typename Cell, typename Tiling>
Variant VariantOf(float forward_microseconds, float backward_microseconds) {
  return {Tiling::kHidden, Tiling::kBlocks, Tiling::kSequences,
          KernelOf<ForwardPass<T, Cell, Tiling>, Tiling>(forward_microseconds),
          KernelOf<BackwardPass<T, Cell, Tiling>, Tiling>(backward_microseconds)};
}

// More blocks and fewer sequences make a step quicker. The opposite lets more sequences run at
// once.
template <typename T, typename Cell>
std::vector<Variant> VariantsOf() {
  return {
      VariantOf<T, Cell, Tiling<1, 32, 1, 8>>(0.29f, 0.31f),
      VariantOf<T, Cell, Tiling<1, 64, 1, 4>>(0.34f, 0.33f),
      VariantOf<T, Cell, Tiling<1, 64, 1, 8>>(0.42f, 0.39f),
      VariantOf<T, Cell, Tiling<4, 32, 1, 4>>(0.33f, 0.37f),
      VariantOf<T, Cell, Tiling<1, 128, 1, 4>>(0.58f, 0.55f),
      VariantOf<T, Cell, Tiling<2, 64, 2, 8>>(0.86f, 0.82f),
      VariantOf<T, Cell, Tiling<8, 32, 1, 4>>(0.42f, 0.50f),
      VariantOf<T, Cell, Tiling<4, 64, 1, 4>>(0.53f, 0.63f),
      VariantOf<T, Cell, Tiling<4, 64, 1, 8>>(0.72f, 0.79f),
      VariantOf<T, Cell, Tiling<4, 64, 2, 8>>(1.00f, 1.01f),
      VariantOf<T, Cell, Tiling<16, 32, 1, 4>>(0.67f, 0.70f),
      VariantOf<T, Cell, Tiling<16, 32, 2, 4>>(0.83f, 0.87f),
      VariantOf<T, Cell, Tiling<16, 32, 2, 8>>(1.00f, 1.26f),
  };
}

template <typename Cell>
std::vector<Variant> VariantsOf(cudnnDataType_t dtype) {
  return dtype == CUDNN_DATA_HALF       ? VariantsOf<__half, Cell>()
         : dtype == CUDNN_DATA_BFLOAT16 ? VariantsOf<__nv_bfloat16, Cell>()
                                        : VariantsOf<float, Cell>();
}

}  // namespace jax_cudnn::fused
