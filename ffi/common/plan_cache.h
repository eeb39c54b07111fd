#pragma once

#include <memory>

#include "common/device.h"
#include "common/lru_cache.h"

namespace jax_cudnn {

constexpr size_t kMaxPlans = 256;  // for each kind of plan and each device

// The device's plan for `key`, from `build()` if there is none. No plan is evicted during a run
// that uses it, so the execute stage finds what the initialize stage built.
template <typename Key, typename Build>
auto& CachedPlan(Device& device, const Key& key, Build build) {
  using Shared = std::shared_ptr<decltype(build())>;
  auto& plans = device.Own<LruCache<Key, Shared>>();
  Shared* plan = plans.Find(key);
  if (!plan) {
    device.Drain();
    const auto is_idle = [](const Shared& plan) { return plan.use_count() == 1; };
    while (plans.size() >= kMaxPlans && plans.TakeOldest(is_idle)) continue;
    plan = &plans.Insert(key, Shared(new Shared::element_type(build())));
  }
  device.KeepForRun(*plan);
  return **plan;
}

}  // namespace jax_cudnn
