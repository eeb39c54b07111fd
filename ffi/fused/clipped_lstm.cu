#include "fused/variants.cuh"

namespace jax_cudnn::fused {

std::vector<Variant> ClippedLstmVariants(cudnnDataType_t dtype) {
  return VariantsOf<Lstm<true>>(dtype);
}

}  // namespace jax_cudnn::fused
