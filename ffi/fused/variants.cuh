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
  shared.exchange.Open();
  if (Tiling::kBlocks > 1) SyncCluster();
  if (threadIdx.x < kCellThreads) {
    Pass(arguments, shared).RunCells();
  } else {
    Pass::RunProducts(arguments, shared);
  }
  if (Tiling::kBlocks > 1) SyncCluster();  // a block's shared memory must outlive every send
}

template <typename Pass, typename Tiling>
Variant::Kernel KernelOf(float step_microseconds) {
  return {reinterpret_cast<const void*>(PassKernel<Pass, Tiling>), sizeof(typename Pass::Shared), step_microseconds};
}

template <typename T, typename Cell, typename Tiling>
Variant VariantOf(float forward_microseconds, float backward_microseconds) {
  return {Tiling::kHidden, Tiling::kBlocks, Tiling::kSequences,
          KernelOf<ForwardPass<T, Cell, Tiling>, Tiling>(forward_microseconds),
          KernelOf<BackwardPass<T, Cell, Tiling>, Tiling>(backward_microseconds)};
}

// More blocks and fewer sequences make a step quicker. The opposite lets more sequences run at once.
template <typename T, typename Cell>
std::vector<Variant> VariantsOf() {
  return {
      VariantOf<T, Cell, Tiling<1, 32, 1, 4>>(0.22f, 0.22f),
      VariantOf<T, Cell, Tiling<1, 32, 2, 8>>(0.40f, 0.40f),
      VariantOf<T, Cell, Tiling<1, 64, 1, 4>>(0.28f, 0.28f),
      VariantOf<T, Cell, Tiling<1, 64, 2, 8>>(0.55f, 0.55f),
      VariantOf<T, Cell, Tiling<4, 32, 1, 4>>(0.40f, 0.40f),
      VariantOf<T, Cell, Tiling<1, 128, 2, 4>>(0.60f, 0.60f),
      VariantOf<T, Cell, Tiling<8, 32, 1, 8>>(0.55f, 0.65f),
      VariantOf<T, Cell, Tiling<4, 64, 1, 8>>(0.70f, 0.75f),
      VariantOf<T, Cell, Tiling<4, 64, 2, 8>>(0.80f, 0.90f),
      VariantOf<T, Cell, Tiling<16, 32, 1, 4>>(0.70f, 0.90f),
      VariantOf<T, Cell, Tiling<16, 32, 3, 4>>(0.90f, 1.40f),
      VariantOf<T, Cell, Tiling<16, 32, 2, 8>>(1.00f, 1.70f),
  };
}

template <typename Cell>
std::vector<Variant> VariantsOf(cudnnDataType_t dtype) {
  return dtype == CUDNN_DATA_HALF       ? VariantsOf<__half, Cell>()
         : dtype == CUDNN_DATA_BFLOAT16 ? VariantsOf<__nv_bfloat16, Cell>()
                                        : VariantsOf<float, Cell>();
}

}  // namespace jax_cudnn::fused
