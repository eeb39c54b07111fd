// Keeps the plans of compiled kernels from the stage that makes them to the one that launches.
#pragma once

#include <mutex>

#include "common/lru_cache.h"
#include "jit/kernel.h"

namespace jax_cudnn::jit {

constexpr size_t kMaxPlans = 1024;

// A copy of the current device's plan for `problem`, from `build()` if there is none.
template <typename Problem, typename Build>
auto PlanFor(const Problem& problem, Build build) {
  using Plan = decltype(build());
  static std::mutex mutex;
  static auto& plans = *new LruCache<std::pair<int, Problem>, Plan>;
  const auto key = std::pair(CurrentDevice(), problem);
  std::unique_lock lock(mutex);
  if (const Plan* plan = plans.Find(key)) return *plan;
  lock.unlock();  // other devices must go on launching
  const Plan plan = build();
  lock.lock();
  return plans.FindOrAdd(key, kMaxPlans, [&] { return plan; });
}

}  // namespace jax_cudnn::jit
