#include "fused/variants.cuh"

namespace jax_cudnn::fused {

std::vector<Variant> PlainVariants(cudnnDataType_t dtype) { return VariantsOf<Plain>(dtype); }

}  // namespace jax_cudnn::fused
