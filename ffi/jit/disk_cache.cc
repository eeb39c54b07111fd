#include "jit/disk_cache.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <functional>
#include <iomanip>
#include <tuple>
#include <vector>

#include "common/error.h"

namespace jax_cudnn::jit {
namespace {

namespace fs = std::filesystem;

// The folder may hold the user's own files too. Only those with this prefix are ever removed.
constexpr char kPrefix[] = "jax_cudnn-kernel-";
constexpr int kDigestSize = 16;

std::string Digest(const std::string& bytes) {
  return Concat(std::hex, std::setfill('0'), std::setw(kDigestSize),
                std::hash<std::string>{}(bytes));
}

struct File {
  const int descriptor;

  ~File() {
    if (descriptor >= 0) close(descriptor);
  }
};

}  // namespace

fs::path DiskCache::PathOf(const std::string& key) const {
  return folder_ / (kPrefix + Digest(key));
}

// A file is the digest of its key and value together, and then the value.
std::optional<std::string> DiskCache::Read(const std::string& key) const {
  if (folder_.empty()) return std::nullopt;
  const File file{open(PathOf(key).c_str(), O_RDONLY | O_NOFOLLOW | O_NONBLOCK | O_CLOEXEC)};
  struct stat status;
  if (fstat(file.descriptor, &status) != 0) return std::nullopt;
  // It will run as code, so no one else may have been able to write it.
  const bool is_private = status.st_uid == geteuid() && !(status.st_mode & (S_IWGRP | S_IWOTH));
  if (!is_private || status.st_size < kDigestSize || uintmax_t(status.st_size) > max_bytes_)
    return std::nullopt;
  std::string bytes(status.st_size, '\0');
  if (read(file.descriptor, bytes.data(), bytes.size()) != status.st_size) return std::nullopt;
  std::string value = bytes.substr(kDigestSize);
  if (!bytes.starts_with(Digest(key + value))) return std::nullopt;
  futimens(file.descriptor, nullptr);
  return value;
}

void DiskCache::Write(const std::string& key, const std::string& value) const {
  if (folder_.empty()) return;
  std::error_code ignored;
  if (fs::create_directories(folder_, ignored))
    fs::permissions(folder_, fs::perms::owner_all, ignored);
  // Renaming is atomic, so other processes see all of a file or none of it.
  const std::string path = PathOf(key), bytes = Digest(key + value) + value;
  std::string draft = path + ".XXXXXX";
  const File file{mkostemp(draft.data(), O_CLOEXEC)};
  if (file.descriptor < 0) return;
  const bool is_whole = write(file.descriptor, bytes.data(), bytes.size()) == std::ssize(bytes);
  if (!is_whole || rename(draft.c_str(), path.c_str()) != 0) unlink(draft.c_str());
  Trim();
}

void DiskCache::Trim() const {
  std::vector<std::tuple<fs::file_time_type, uintmax_t, fs::path>> files;
  std::error_code error, is_gone;
  for (fs::directory_iterator entry(folder_, error), end; entry != end; entry.increment(error)) {
    if (!entry->path().filename().native().starts_with(kPrefix)) continue;
    const uintmax_t bytes = entry->file_size(is_gone);
    if (!is_gone) files.emplace_back(entry->last_write_time(is_gone), bytes, entry->path());
  }
  std::ranges::sort(files, std::greater());
  uintmax_t total = 0;
  for (const auto& [time, bytes, path] : files) {
    if ((total += bytes) > max_bytes_) fs::remove(path, error);
  }
}

}  // namespace jax_cudnn::jit
