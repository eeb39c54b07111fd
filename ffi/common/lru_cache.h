#pragma once

#include <list>
#include <map>
#include <optional>
#include <utility>

namespace jax_cudnn {

// A map that knows its least recently used entry.
template <typename Key, typename Value>
class LruCache {
 public:
  size_t size() const { return entries_.size(); }

  Value* Find(const Key& key) {
    const auto found = index_.find(key);
    if (found == index_.end()) return nullptr;
    entries_.splice(entries_.begin(), entries_, found->second);
    return &found->second->second;
  }

  // `key` must be new.
  Value& Insert(const Key& key, Value value) {
    entries_.emplace_front(key, std::move(value));
    index_.emplace(key, entries_.begin());
    return entries_.front().second;
  }

  // The value for `key`, from `make()` if there is none. That evicts the oldest beyond `most`.
  template <typename Make>
  Value& FindOrAdd(const Key& key, size_t most, Make make) {
    if (Value* found = Find(key)) return *found;
    if (size() >= most) TakeOldest([](const Value&) { return true; });
    return Insert(key, make());
  }

  // Removes the oldest value for which `may_go` holds, if there is one.
  template <typename Predicate>
  std::optional<Value> TakeOldest(Predicate may_go) {
    for (auto entry = entries_.end(); entry != entries_.begin();) {
      if (!may_go((--entry)->second)) continue;
      std::optional<Value> value = std::move(entry->second);
      index_.erase(entry->first);
      entries_.erase(entry);
      return value;
    }
    return std::nullopt;
  }

 private:
  using Entries = std::list<std::pair<Key, Value>>;
  Entries entries_;  // newest first
  std::map<Key, typename Entries::iterator> index_;
};

}  // namespace jax_cudnn
