#pragma once

#include "common/device.h"
#include "common/lru_cache.h"

namespace jax_cudnn {

constexpr size_t kMaxPlans = 256;  // for each kind of plan and each device

// The device's plan for `key`, from `build()` if there is none. It lasts until the next lookup.
template <typename Key, typename Build>
auto& CachedPlan(Device& device, const Key& key, Build build) {
  auto& plans = device.Own<LruCache<Key, decltype(build())>>();
  if (auto* plan = plans.Find(key)) return *plan;
  if (plans.size() >= kMaxPlans) {
    device.Drain();
    plans.TakeOldest();
  }
  return plans.Insert(key, build());
}

}  // namespace jax_cudnn
