#include "common/device.h"

#include "common/error.h"

namespace jax_cudnn {

struct Device::Resources {
  CudnnHandle cudnn;
  Stream recording_stream;
  Event last_work;
  cudaStream_t last_stream = nullptr;
};

Device::Device(cudaStream_t stream) : stream_(stream) {
  static std::array<std::mutex, kMaxDevices> mutexes;
  JC_CHECK(cudaGetDevice(&ordinal_));
  lock_ = std::unique_lock(mutexes.at(ordinal_));
  resources_ = &Own<Resources>();
  if (!resources_->last_work) {
    JC_CHECK(cudaEventCreateWithFlags(resources_->last_work.Receive(), cudaEventDisableTiming));
  } else if (resources_->last_stream != stream) {
    JC_CHECK(cudaStreamWaitEvent(stream, resources_->last_work));
  }
  resources_->last_stream = stream;
}

Device::~Device() { cudaEventRecord(resources_->last_work, stream_); }

cudnnHandle_t Device::Cudnn(cudaStream_t stream) {
  if (!resources_->cudnn) JC_CHECK(cudnnCreate(resources_->cudnn.Receive()));
  JC_CHECK(cudnnSetStream(resources_->cudnn, stream));
  return resources_->cudnn;
}

cudaStream_t Device::RecordingStream() {
  Stream& stream = resources_->recording_stream;
  if (!stream) {
    // cuDNN rebuilds its inner streams whenever the priority of the handle's stream changes.
    int priority = 0;
    JC_CHECK(cudaStreamGetPriority(stream_, &priority));
    JC_CHECK(cudaStreamCreateWithPriority(stream.Receive(), cudaStreamNonBlocking, priority));
  }
  return stream;
}

void Device::Drain() { JC_CHECK(cudaStreamSynchronize(stream_)); }

}  // namespace jax_cudnn
