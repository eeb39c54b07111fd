// Keeps compiled kernels from one process to the next. Any failure counts as a cache miss.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>

namespace jax_cudnn::jit {

class DiskCache {
 public:
  // An empty `folder` keeps nothing. Past `max_bytes`, the least recently used entries are
  // removed.
  DiskCache(std::filesystem::path folder, uintmax_t max_bytes)
      : folder_(std::move(folder)), max_bytes_(max_bytes) {}

  std::optional<std::string> Read(const std::string& key) const;
  void Write(const std::string& key, const std::string& value) const;

 private:
  std::filesystem::path PathOf(const std::string& key) const;
  void Trim() const;

  std::filesystem::path folder_;
  uintmax_t max_bytes_;
};

}  // namespace jax_cudnn::jit
