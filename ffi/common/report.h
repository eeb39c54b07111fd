// What `jax_cudnn.plans()` shows.
#pragma once

#include <map>
#include <string>
#include <vector>

namespace jax_cudnn {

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
