#include "common/arena.h"

#include <algorithm>
#include <atomic>
#include <limits>
#include <optional>
#include <random>
#include <vector>

#include "common/copy.h"
#include "common/error.h"
#include "common/graph.h"
#include "common/lru_cache.h"

namespace jax_cudnn {
namespace {

constexpr size_t kAlignment = 256;
constexpr size_t kMaxGraphs = 256;
constexpr size_t kBytesPerNode = 4096;  // an allowance for the driver's copy of a graph
constexpr size_t kNoRefusal = std::numeric_limits<size_t>::max();

std::atomic<size_t> arena_limit = size_t{2} << 30;
std::atomic<size_t> bytes_on_all_devices = 0;

class Arena {
 public:
  bool Run(Device& device, WorkId id, std::span<const Slot> slots, const Work& work) {
    if (limit_ != arena_limit) {
      limit_ = arena_limit;
      refused_size_ = kNoRefusal;
      Release(device);
    }
    size_t needed = 0;
    for (const Slot& slot : slots) needed += Aligned(slot.bytes);
    if (needed > size_ && !Grow(device, needed)) return false;
    const std::optional<Graph>* graph = graphs_.Find(id);
    if (graph && !graph->has_value()) return false;

    std::vector<void*> addresses;
    Copies in{.known_tag = last_run_}, out{.known_tag = ++last_run_};
    char* next = static_cast<char*>(static_cast<void*>(memory_));
    for (const Slot& slot : slots) {
      addresses.push_back(slot.bytes ? next : nullptr);
      in.Add({next, slot.copy_from, slot.bytes, slot.tag});
      out.Add({slot.copy_to, next, slot.bytes});
      if (slot.copy_to && slot.tag) out.new_tag = slot.tag;
      next += Aligned(slot.bytes);
    }
    in.Launch(device.stream());
    // The first run is plain, since libraries can't set themselves up while being recorded.
    graph ? (*graph)->Launch(device.stream()) : work(device.stream(), addresses);
    out.Launch(device.stream());
    if (!graph) Record(device, id, [&](cudaStream_t stream) { work(stream, addresses); });
    return true;
  }

 private:
  static size_t Aligned(size_t bytes) { return (bytes + kAlignment - 1) / kAlignment * kAlignment; }

  static size_t BytesOf(const std::optional<Graph>& graph) {
    return graph ? graph->nodes() * kBytesPerNode : 0;
  }

  bool Grow(Device& device, size_t needed) {
    const size_t largest = limit_ - limit_ / 16;  // the rest is for graphs
    if (needed > largest || needed >= refused_size_) return false;
    // Growing drops every graph, so leave room to spare: but not the room that graphs need.
    const size_t roomy = std::max(needed, std::min(2 * size_, limit_ - limit_ / 4));
    Release(device);
    for (size_t size : {roomy, needed}) {
      if (cudaMalloc(memory_.Receive(), size) == cudaSuccess) {
        bytes_on_all_devices += size_ = size;
        return true;
      }
      cudaGetLastError();
    }
    refused_size_ = needed;
    return false;
  }

  void Record(Device& device, WorkId id, const std::function<void(cudaStream_t)>& work) {
    std::optional<Graph> graph;  // left empty, it marks work that must run plainly
    try {
      graph.emplace(device, work);
    } catch (const std::runtime_error&) {
      // The work has just run, so it is only recording that failed.
    }
    if (size_ + BytesOf(graph) > limit_) graph.reset();
    while (graphs_.size() >= kMaxGraphs || size_ + graph_bytes_ + BytesOf(graph) > limit_) {
      DropOldestGraph();
    }
    graph_bytes_ += BytesOf(graph);
    bytes_on_all_devices += BytesOf(graph);
    graphs_.Insert(id, std::move(graph));
  }

  // CUDA keeps a graph alive until its queued launches end.
  void DropOldestGraph() {
    const size_t bytes = BytesOf(graphs_.TakeOldest());
    graph_bytes_ -= bytes;
    bytes_on_all_devices -= bytes;
  }

  void Release(Device& device) {
    if (size_) device.Drain();
    while (graphs_.size()) DropOldestGraph();
    memory_ = {};
    ++last_run_;
    bytes_on_all_devices -= std::exchange(size_, 0);
  }

  DeviceMemory memory_;
  // Counts from a random start, so that no other arena's tag is taken for one of ours.
  uint64_t last_run_ = uint64_t{std::random_device()()} << 32 | 1;
  size_t size_ = 0;
  size_t limit_ = 0;
  size_t refused_size_ = kNoRefusal;  // the device had no room for this much
  LruCache<WorkId, std::optional<Graph>> graphs_;
  size_t graph_bytes_ = 0;
};

}  // namespace

bool RunInArena(Device& device, WorkId id, std::span<const Slot> slots, const Work& work) {
  return device.Own<Arena>().Run(device, id, slots, work);
}

void SetArenaLimit(size_t bytes) { arena_limit = bytes; }

size_t ArenaBytes() { return bytes_on_all_devices; }

}  // namespace jax_cudnn
