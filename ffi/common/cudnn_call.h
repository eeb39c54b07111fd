// A call that holds its device, and so may use cuDNN's handle and the arena.
#pragma once

#include "common/call.h"
#include "common/device.h"
#include "common/memory.h"

namespace jax_cudnn {

class CudnnCall : public Call {
 public:
  explicit CudnnCall(const Call& call)
      : Call(call),
        device(stream, is_initializing ? Stage::kInitialize : Stage::kExecute),
        memory(device, context_) {}

  Device device;
  Memory memory;
};

}  // namespace jax_cudnn
