#pragma once

#include <functional>

#include "common/device.h"

namespace jax_cudnn {

// Work recorded as a CUDA graph, so that one launch queues it all.
class Graph {
 public:
  // Records what `work` queues on the stream that it is given, without running it.
  Graph(Device& device, const std::function<void(cudaStream_t)>& work);

  void Launch(cudaStream_t stream) const;
  size_t nodes() const { return nodes_; }

 private:
  Owner<cudaGraphExec_t, cudaGraphExecDestroy> executable_;
  size_t nodes_ = 0;
};

}  // namespace jax_cudnn
