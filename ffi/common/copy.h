#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

namespace jax_cudnn {

// Device-to-device copies, made by one launch.
struct Copies {
  static constexpr int kCapacity = 16;

  struct Copy {
    void* to;
    const void* from;
    size_t bytes;
    // If there is a `tag`, the copy is skipped when it holds `known_tag`.
    const uint64_t* tag = nullptr;
  };

  void Add(Copy copy) {
    if (copy.to && copy.from && copy.bytes) list[count++] = copy;
  }
  void Launch(cudaStream_t stream) const;
  // Loads the kernel, which its first launch would otherwise do.
  static void LoadKernel();

  Copy list[kCapacity] = {};
  int count = 0;
  uint64_t known_tag = 0;
  uint64_t* new_tag = nullptr;  // if there is one, it is set to `known_tag`
};

}  // namespace jax_cudnn
