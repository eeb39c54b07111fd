// The faults of cuDNN's engines that are public, and that the audit can't find: it doesn't survive
// an illegal access, and can't see that results vary.
#pragma once

#include <string>
#include <vector>

namespace jax_cudnn::conv {

// A compute capability of 8.6 is 86, and version 9.23.1 is 92301.
struct Platform {
  int capability, cudnn, cublas;
};

// With the libraries that this process has loaded.
Platform LoadedPlatform(int capability);

// Their names without knobs, such as "forward:eng5".
std::vector<std::string> FaultyEngines(const Platform& platform);

}  // namespace jax_cudnn::conv
