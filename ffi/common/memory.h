// Device memory that lasts for one call.
#pragma once

#include <functional>
#include <memory>

#include "common/device.h"
#include "xla/ffi/api/ffi.h"

namespace jax_cudnn {

// It may be released while work that uses it is still queued.
using Scratch = std::unique_ptr<void, std::function<void(void*)>>;

constexpr size_t Aligned(size_t bytes) { return (bytes + 255) / 256 * 256; }

class Memory {
 public:
  Memory(Device& device, xla::ffi::Context context) : device_(device), context_(context) {}

  // From XLA's pool. Throws OutOfMemory if that has no room.
  Scratch Allocate(size_t bytes);

  // The rest are for the initialize stage.

  // Whether `Allocate` would succeed. A pool that grows on demand does so now.
  bool PoolHasRoom(size_t bytes);
  // Whether the GPU could give this much outside the pool, and still load kernels.
  static bool HasRoomBesidePool(size_t bytes);
  // From beside the pool, which a large model may fill, or else from it. Throws OutOfMemory.
  Scratch AllocateForTrial(size_t bytes);

 private:
  struct Refusal;

  Device& device_;
  xla::ffi::Context context_;
};

}  // namespace jax_cudnn
