// What the user allows in the choice of an algorithm, how candidates are timed, and the report.
#pragma once

#include <cstdint>
#include <functional>
#include <limits>
#include <map>
#include <string>
#include <vector>

#include "common/call.h"

namespace jax_cudnn {

struct Tuning {
  bool timed;
  std::string algorithm;  // empty for any
  int64_t workspace_limit;
  bool deterministic;

  auto operator<=>(const Tuning&) const = default;
};

Tuning ReadTuning(const Call& call);

// Milliseconds for one `launch`, which queues work on `stream` and must have run before. One that
// is long, or clearly slower than `best_so_far`, is run only once.
float Time(cudaStream_t stream, const std::function<void()>& launch,
           float best_so_far = std::numeric_limits<float>::infinity());

struct PlanReport {
  std::string problem;
  int device;
  std::string implementation;
  std::string algorithm;
  size_t workspace_bytes;
  std::map<std::string, float> candidates;  // milliseconds
};

void Report(PlanReport report);
std::vector<PlanReport> Reports();

}  // namespace jax_cudnn
