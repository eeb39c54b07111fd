#include "fused/variants.cuh"

namespace jax_cudnn::fused {

std::vector<Variant> GruVariants(cudnnDataType_t dtype) { return VariantsOf<Gru>(dtype); }

}  // namespace jax_cudnn::fused
