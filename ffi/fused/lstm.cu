#include "fused/variants.cuh"

namespace jax_cudnn::fused {

std::vector<Variant> LstmVariants(cudnnDataType_t dtype) { return VariantsOf<Lstm>(dtype); }

}  // namespace jax_cudnn::fused
