// How cell warps and product warps hand values to each other, once a step for each group.
#pragma once

#include "place.cuh"

inline uint32_t SharedAddress(const void* pointer) { return __cvta_generic_to_shared(pointer); }

// Who hears a thread's sends, and how a reader waits. This reaches the thread's own block.
struct WithinBlock {
  template <typename Values>
  static void Send(const Values& values, uint32_t to, uint32_t, int) {
    values.StoreShared(to);
  }

  static void Finish(uint32_t barrier, int) {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
  }

  static bool HasArrived(uint32_t barrier, int parity) {
    uint32_t is_done;
    asm volatile(
        "{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2;"
        " selp.b32 %0, 1, 0, p; }"
        : "=r"(is_done)
        : "r"(barrier), "r"(parity)
        : "memory");
    return is_done;
  }

  static void Synchronize() { __syncthreads(); }

  // Synchronises, and says whether any thread passed true.
  static bool Any(bool vote) { return __syncthreads_or(vote); }
};

// This reaches every block of the cluster. The GPU always runs them at once, so none can deadlock.
struct WithinCluster {
  template <typename Values>
  static void Send(const Values& values, uint32_t to, uint32_t barrier, int peer) {
    values.StoreOnPeer(OnPeer(to, peer), OnPeer(barrier, peer));
  }

  // Bytes are counted as they land. A block gets as many as it sends.
  static void Finish(uint32_t barrier, int bytes_sent) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier),
                 "r"(bytes_sent)
                 : "memory");
  }

  static bool HasArrived(uint32_t barrier, int parity) {
    uint32_t is_done;
    asm volatile(
        "{ .reg .pred p; mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 p, [%1], %2;"
        " selp.b32 %0, 1, 0, p; }"
        : "=r"(is_done)
        : "r"(barrier), "r"(parity)
        : "memory");
    return is_done;
  }

  static void Synchronize() {
    asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
  }

  static bool Any(bool vote) {
    extern __shared__ uint32_t votes[];  // every message has been read by now
    vote = __syncthreads_or(vote);
    Synchronize();
    if (threadIdx.x < kBlocks) {
      const uint32_t to = OnPeer(SharedAddress(votes + BlockInCluster()), threadIdx.x);
      asm volatile("st.shared::cluster.u32 [%0], %1;" ::"r"(to), "r"(int{vote}) : "memory");
    }
    Synchronize();
    return __syncthreads_or(threadIdx.x < kBlocks && votes[threadIdx.x]);
  }

 private:
  static uint32_t OnPeer(uint32_t address, int peer) {
    asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(peer));
    return address;
  }
};

// The one that reaches all blocks with units of this thread's sequences.
using WithinLayer = Conditional<kBlocks == 1, WithinBlock, WithinCluster>;

// Each group's message is `kItems` items, from `kSenders` threads of each block in `Reach`. Steps
// alternate between two buffers. That is enough, as the two kinds of warp wait for each other in
// turn: none sends step n + 2 until all have read n.
template <typename Reach, typename Item, int kItems, int kSenders>
class Channel {
  struct alignas(128) Buffer {
    Item items[kItems];
    uint64_t barrier;
  };

 public:
  // All must synchronise between this and the first `Send`.
  void Open() {
    if (threadIdx.x >= 2 * kGroups) return;
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(OwnBarrier()), "n"(kSenders));
  }

  // Lets it be opened again.
  void Close() {
    if (threadIdx.x >= 2 * kGroups) return;
    asm volatile("mbarrier.inval.shared::cta.b64 [%0];" ::"r"(OwnBarrier()));
  }

  // One thread's end. It carries its addresses from step to step, which keeps the compiler from
  // working them out again while other warps wait.
  class Port {
   public:
    // The thread's own place is `offset` bytes into the message.
    Port(Channel& channel, unsigned offset)
        : place_(SharedAddress(channel.buffers_) + offset),
          barrier_(SharedAddress(channel.buffers_) + kItems * sizeof(Item)) {}

    // Writes to the thread's place in block `peer`, `item` items and `skip` bytes further on.
    template <typename T, int N>
    void Send(int group, const Pack<T, N>& values, int item = 0, int peer = 0, int skip = 0) const {
      Reach::Send(values, Address(group, item) + skip, Barrier(group), peer);
    }

    // Every sender calls this after its last `Send`.
    void Finish(int group, int bytes_sent = 0) const { Reach::Finish(Barrier(group), bytes_sent); }

    void Wait(int group, int step) const {
#pragma unroll 1
      for (int tries = 0; !Reach::HasArrived(Barrier(group), step >> 1 & 1); ++tries) {
        if (tries == kMostTries) __trap();
      }
    }

    template <typename T, int N>
    Pack<T, N> Read(int group, int item = 0, int skip = 0) const {
      return Pack<T, N>::LoadShared(Address(group, item) + skip);
    }

    void SwitchBuffersAfter(int step) {
      const int jump = (step & 1 ? -kGroups : kGroups) * kBufferBytes;
      place_ += jump, barrier_ += jump;
    }

   private:
    uint32_t Address(int group, int item) const {
      return place_ + group * kBufferBytes + item * int{sizeof(Item)};
    }
    uint32_t Barrier(int group) const { return barrier_ + group * kBufferBytes; }

    uint32_t place_, barrier_;
  };

 private:
  static constexpr int kBufferBytes = sizeof(Buffer);
  static constexpr int kMostTries = 1 << 26;  // seconds at the least, where a step takes 1 µs

  uint32_t OwnBarrier() const {
    return SharedAddress(&buffers_[threadIdx.x % 2][threadIdx.x / 2].barrier);
  }

  Buffer buffers_[2][kGroups];
};

// The block's shared memory, as the two channels of a pass.
template <typename Channels, bool kIsBackward>
Channels& SharedChannels() {
  static_assert(sizeof(Channels) <= kTiling.SharedBytes(Cell::kRecurrentGates, kIsBackward));
  extern __shared__ __align__(128) uint4 memory[];
  return *reinterpret_cast<Channels*>(memory);
}
