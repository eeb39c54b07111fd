#include "jit/kernel.h"

#include <map>
#include <mutex>

#include "common/error.h"
#include "jit/compiler.h"

namespace jax_cudnn::jit {
namespace {

class LaunchConfig : public cudaLaunchConfig_t {
 public:
  LaunchConfig(const Grid& grid, cudaStream_t stream)
      : cudaLaunchConfig_t{dim3(grid.clusters * grid.cluster_blocks),
                           dim3(grid.threads),
                           size_t(grid.shared_bytes),
                           stream,
                           &cluster_,
                           1} {
    cluster_.id = cudaLaunchAttributeClusterDimension;
    cluster_.val.clusterDim = {unsigned(grid.cluster_blocks), 1, 1};
  }

 private:
  cudaLaunchAttribute cluster_{};
};

cudaKernel_t Load(const std::string& source, cudaStream_t stream) {
  const auto cubin = Compile(source, Architecture());
  if (stream) JC_CHECK(cudaStreamSynchronize(stream));
  cudaLibrary_t library;
  cudaKernel_t function;
  JC_CHECK(cudaLibraryLoadData(&library, cubin->data(), nullptr, nullptr, 0, nullptr, nullptr, 0));
  JC_CHECK(cudaLibraryGetKernel(&function, library, "Kernel"));
  // These also load the code, which the first launch would otherwise do.
  JC_CHECK(cudaFuncSetAttribute(function, cudaFuncAttributeMaxDynamicSharedMemorySize,
                                DeviceAttribute(cudaDevAttrMaxSharedMemoryPerBlockOptin)));
  JC_CHECK(cudaFuncSetAttribute(function, cudaFuncAttributeNonPortableClusterSizeAllowed, 1));
  return function;
}

}  // namespace

int CurrentDevice() {
  int ordinal = 0;
  JC_CHECK(cudaGetDevice(&ordinal));
  return ordinal;
}

int DeviceAttribute(cudaDeviceAttr attribute) {
  int value = 0;
  JC_CHECK(cudaDeviceGetAttribute(&value, attribute, CurrentDevice()));
  return value;
}

int Architecture() {
  return 10 * DeviceAttribute(cudaDevAttrComputeCapabilityMajor) +
         DeviceAttribute(cudaDevAttrComputeCapabilityMinor);
}

Kernel::Kernel(const std::string& source, cudaStream_t stream) {
  static std::mutex mutex;
  static auto& loaded = *new std::map<std::pair<int, std::string>, cudaKernel_t>;
  const auto key = std::pair(CurrentDevice(), source);
  std::unique_lock lock(mutex);
  if (!loaded.contains(key)) {
    lock.unlock();  // other devices must go on launching
    const cudaKernel_t function = Load(source, stream);
    lock.lock();
    loaded.emplace(key, function);
  }
  function_ = loaded.at(key);
}

int Kernel::ResidentClusters(const Grid& grid) const {
  const LaunchConfig config(grid, nullptr);
  int clusters = 0;
  const cudaError_t status = cudaOccupancyMaxActiveClusters(&clusters, function_, &config);
  cudaGetLastError();  // a cluster that is too large is an answer, not a failure
  return status == cudaSuccess ? clusters : 0;
}

void Kernel::Launch(const Grid& grid, const void* arguments, cudaStream_t stream) const {
  const LaunchConfig config(grid, stream);
  void* pointers[] = {const_cast<void*>(arguments)};
  JC_CHECK(cudaLaunchKernelExC(&config, function_, pointers));
}

}  // namespace jax_cudnn::jit
