#include "fused/plan.h"

#include <algorithm>
#include <future>
#include <limits>

#include "common/tuning.h"

namespace jax_cudnn::fused {
namespace {

class LaunchConfig : public cudaLaunchConfig_t {
 public:
  LaunchConfig(const Variant::Kernel& kernel, int blocks, int clusters, cudaStream_t stream)
      : cudaLaunchConfig_t{
            dim3(blocks * clusters), dim3(kThreads), kernel.shared_bytes, stream, &cluster_, 1} {
    cluster_.id = cudaLaunchAttributeClusterDimension;
    cluster_.val.clusterDim = {unsigned(blocks), 1, 1};
  }

 private:
  cudaLaunchAttribute cluster_{};
};

// How many clusters the current device runs at once, each with its multiprocessors to itself.
int ResidentClusters(const Variant::Kernel& kernel, int blocks) {
  // Asking for over half of a multiprocessor's shared memory keeps a second block off it.
  int ordinal = 0, most_shared_bytes = 0, clusters = 0;
  JC_CHECK(cudaGetDevice(&ordinal));
  JC_CHECK(
      cudaDeviceGetAttribute(&most_shared_bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin, ordinal));
  const LaunchConfig config({kernel.function, size_t(most_shared_bytes), 0}, blocks, 1, nullptr);
  const auto allow = [&](cudaFuncAttribute attribute, int value) {
    return cudaFuncSetAttribute(kernel.function, attribute, value) == cudaSuccess;
  };
  const bool fits =
      std::cmp_less_equal(kernel.shared_bytes, most_shared_bytes) &&
      allow(cudaFuncAttributeMaxDynamicSharedMemorySize, most_shared_bytes) &&
      allow(cudaFuncAttributeNonPortableClusterSizeAllowed, 1) &&
      cudaOccupancyMaxActiveClusters(&clusters, kernel.function, &config) == cudaSuccess;
  cudaGetLastError();
  return fits ? clusters : 0;
}

std::vector<Variant> VariantsFor(const Problem& problem) {
  Require(problem.dtype != DataType::F64, "the fused kernels have no float64 form");
  const cudnnDataType_t dtype = ToCudnn(problem.dtype);
  if (problem.mode == "lstm")
    return problem.clips ? ClippedLstmVariants(dtype) : LstmVariants(dtype);
  if (problem.mode == "gru") return GruVariants(dtype);
  Require(problem.mode == "tanh" || problem.mode == "relu", "unknown mode ", problem.mode);
  return PlainVariants(dtype);
}

std::string NameOf(const Variant& variant) {
  return Concat("cluster_", variant.blocks, "x", variant.hidden / variant.blocks, "x",
                variant.sequences);
}

}  // namespace

std::string Problem::ToString() const {
  return Concat(mode, backward ? " backward " : " forward ", jax_cudnn::ToString(dtype),
                " members=", members, " batch=", batch, " hidden=", hidden,
                " directions=", directions);
}

Plan::Plan(Device& device, const Problem& problem) {
  float best = std::numeric_limits<float>::infinity();
  std::string best_name;
  for (const Variant& variant : VariantsFor(problem)) {
    const auto name = NameOf(variant);
    if (variant.hidden < problem.hidden) continue;
    if (!problem.tiling.empty() && problem.tiling != name) continue;
    const Variant::Kernel& kernel = problem.backward ? variant.backward : variant.forward;
    const int resident = ResidentClusters(kernel, variant.blocks);
    if (resident == 0) continue;
    const int64_t clusters =
        problem.members * problem.directions * ((problem.batch - 1) / variant.sequences + 1);
    const float estimate = kernel.step_microseconds * ((clusters - 1) / resident + 1);
    if (estimate >= best) continue;
    Narrow(clusters * variant.blocks, "the number of blocks");
    best = estimate, best_name = name;
    kernel_ = kernel, blocks_ = variant.blocks, clusters_ = int(clusters);
  }
  Require(blocks_ > 0, "no fused kernel ", problem.tiling, " fits this hidden size and device");
  Report({problem.ToString(), device.ordinal(), "fused", best_name, 0, {}});
}

void Plan::Launch(const Arguments& arguments, cudaStream_t stream) const {
  const LaunchConfig config(kernel_, blocks_, clusters_, stream);
  void* pointers[] = {const_cast<Arguments*>(&arguments)};
  JC_CHECK(cudaLaunchKernelExC(&config, kernel_.function, pointers));
}

std::vector<std::tuple<std::string, int, int, int>> Tilings() {
  std::vector<std::tuple<std::string, int, int, int>> tilings;
  for (const Variant& variant : PlainVariants(CUDNN_DATA_FLOAT)) {
    tilings.emplace_back(NameOf(variant), variant.hidden, variant.blocks, variant.sequences);
  }
  return tilings;
}

int LargestHidden(int ordinal) {
  // On a thread of its own, which leaves the caller's current device alone.
  const auto query = [ordinal] {
    int has_clusters = 0, largest = 0;
    JC_CHECK(cudaDeviceGetAttribute(&has_clusters, cudaDevAttrClusterLaunch, ordinal));
    if (!has_clusters) return 0;
    JC_CHECK(cudaSetDevice(ordinal));
    for (const Variant& variant : LstmVariants(CUDNN_DATA_FLOAT)) {  // no others need more
      if (ResidentClusters(variant.backward, variant.blocks))
        largest = std::max(largest, variant.hidden);
    }
    return largest;
  };
  return std::async(std::launch::async, query).get();
}

}  // namespace jax_cudnn::fused
