#pragma once

#include <memory>
#include <optional>
#include <string>

#include "common/tuning.h"
#include "conv/problem.h"

namespace cudnn_frontend::graph {
class Graph;
}

namespace jax_cudnn::conv {

// The engines that cuDNN offers for a problem, in the order of its heuristics. This hides
// cudnn-frontend, which takes half a minute to compile, from every other file.
class Engines {
 public:
  // Throws LibraryError if cuDNN can't express the problem.
  Engines(cudnnHandle_t cudnn, const Problem& problem, const Tuning& tuning);

  int64_t size() const;
  std::string Name(int64_t index) const;
  // Readies an engine and returns its workspace size, or nothing if it is unfit for the problem.
  std::optional<size_t> Build(int64_t index);
  void Run(cudnnHandle_t cudnn, int64_t index, const Addresses& at, void* workspace) const;

 private:
  std::shared_ptr<cudnn_frontend::graph::Graph> graph_;
  bool bias_, residual_;
};

}  // namespace jax_cudnn::conv
