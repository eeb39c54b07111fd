#include "fused/variants.cuh"

namespace jax_cudnn::fused {

std::vector<Variant> LstmVariants(cudnnDataType_t dtype) { return VariantsOf<Lstm<false>>(dtype); }

}  // namespace jax_cudnn::fused
