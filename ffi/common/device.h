// What we keep for each GPU, and the lock that gives one handler at a time the use of it.
#pragma once

#include <array>
#include <mutex>

#include "common/owner.h"

namespace jax_cudnn {

// Holds the current device. Work queued under it is ordered after the previous holder's, even on
// another stream, since both use the one cuDNN handle and the one arena.
class Device {
 public:
  explicit Device(cudaStream_t stream);
  ~Device();

  int ordinal() const { return ordinal_; }
  cudaStream_t stream() const { return stream_; }
  // The handle, set to queue its work on `stream`.
  cudnnHandle_t Cudnn(cudaStream_t stream);
  cudnnHandle_t Cudnn() { return Cudnn(stream_); }
  // A stream on which nothing ever runs, for recording graphs.
  cudaStream_t RecordingStream();
  // Waits for all that we have queued, so that what it uses can be destroyed.
  void Drain();

  // This device's instance of `T`. It is never destroyed: CUDA may be gone by the time of exit.
  template <typename T>
  T& Own() {
    static std::array<T*, kMaxDevices> instances{};
    if (!instances[ordinal_]) instances[ordinal_] = new T;
    return *instances[ordinal_];
  }

 private:
  static constexpr int kMaxDevices = 256;
  struct Resources;

  int ordinal_;
  cudaStream_t stream_;
  std::unique_lock<std::mutex> lock_;
  Resources* resources_;
};

}  // namespace jax_cudnn
