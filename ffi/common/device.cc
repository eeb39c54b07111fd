#include "common/device.h"

#include <set>

#include "common/error.h"

namespace jax_cudnn {
namespace {

thread_local std::set<std::shared_ptr<void>> kept_for_run;

}  // namespace

struct Device::Resources {
  CudnnHandle cudnn;
  Stream recording_stream;
  Event last_work;
  cudaStream_t last_stream = nullptr;
  uint64_t run = 0;
};

Device::Device(cudaStream_t stream, Stage stage) : stream_(stream) {
  static std::array<std::mutex, kMaxDevices> mutexes;
  JC_CHECK(cudaGetDevice(&ordinal_));
  lock_ = std::unique_lock(mutexes.at(ordinal_));
  resources_ = &Own<Resources>();
  if (std::exchange(last_stage, stage) == Stage::kExecute && stage == Stage::kInitialize) {
    ++resources_->run;
    kept_for_run.clear();
  }
}

Device::~Device() {
  if (has_used_stream_) cudaEventRecord(resources_->last_work, stream_);
}

uint64_t Device::run() const { return resources_->run; }

cudaStream_t Device::stream() {
  if (!resources_->last_work) {
    JC_CHECK(cudaEventCreateWithFlags(resources_->last_work.Receive(), cudaEventDisableTiming));
  } else if (resources_->last_stream != stream_) {
    JC_CHECK(cudaStreamWaitEvent(stream_, resources_->last_work));
  }
  has_used_stream_ = true;
  return resources_->last_stream = stream_;
}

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

void Device::Drain() { JC_CHECK(cudaStreamSynchronize(stream())); }

void Device::KeepForRun(std::shared_ptr<void> object) { kept_for_run.insert(std::move(object)); }

}  // namespace jax_cudnn
