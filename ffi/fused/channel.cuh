// How cell warps and product warps hand values to each other, once a step for each group.
#pragma once

#include "fused/pack.cuh"

namespace jax_cudnn::fused {

// Each group's message is `kItems` items. Steps alternate between two buffers. That is enough, as
// the two kinds of warp wait for each other in turn: none sends step n + 2 until all have read n.
//
// `kSenders` threads of each block send. With more than one block, each writes part of every
// block's message. They wait only on their own cluster, which the GPU always runs at once, so
// nothing can deadlock.
template <typename Item, int kItems, int kGroups, int kBlocks, int kSenders>
class Channel {
  struct alignas(128) Buffer {
    Item items[kItems];
    uint64_t barrier;
  };

 public:
  // The cluster must synchronise between this and the first `Send`.
  __device__ void Open() {
    if (threadIdx.x >= 2 * kGroups) return;
    const uint32_t barrier = Address(&buffers_[threadIdx.x % 2][threadIdx.x / 2].barrier);
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "n"(kSenders));
  }

  // One thread's end. It carries its addresses from step to step, which keeps the compiler from
  // working them out again while other warps wait.
  class Port {
   public:
    // The thread's own place is `offset` bytes into the message.
    __device__ Port(Channel& channel, unsigned offset)
        : place_(Address(channel.buffers_) + offset),
          barrier_(Address(channel.buffers_) + kBytes) {}

    // Writes to the thread's place in block `peer`, `item` items and `skip` bytes further on.
    template <typename T, int N>
    __device__ void Send(int group, const Pack<T, N>& values, int item = 0, int peer = 0,
                         int skip = 0) const {
      const uint32_t to = Place(group, item) + skip;
      if constexpr (kBlocks == 1) {
        values.StoreShared(to);
      } else {
        values.StoreOnPeer(OnPeer(to, peer), OnPeer(Barrier(group), peer));
      }
    }

    // Every sender calls this after its last `Send`. In a cluster the bytes are counted as they
    // land, and the block's senders between them say how many to expect.
    __device__ void Finish(int group) const {
      static_assert(kBlocks == 1 || kBytes % kSenders == 0);
      if constexpr (kBlocks == 1) {
        asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(Barrier(group)) : "memory");
      } else {
        asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(Barrier(group)),
                     "n"(kBytes / kSenders)
                     : "memory");
      }
    }

    __device__ void Wait(int group, int step) const {
      asm volatile(
          "{ .reg .pred done; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;"
          " @!done bra AGAIN; }" ::"r"(Barrier(group)),
          "r"(step >> 1 & 1)
          : "memory");
    }

    template <typename T, int N>
    __device__ Pack<T, N> Read(int group, int item = 0) const {
      return Pack<T, N>::LoadShared(Place(group, item));
    }

    __device__ void Leave(int step) {
      const int jump = (step & 1 ? -kGroups : kGroups) * kBufferBytes;
      place_ += jump, barrier_ += jump;
    }

   private:
    __device__ uint32_t Place(int group, int item) const {
      return place_ + group * kBufferBytes + item * int{sizeof(Item)};
    }
    __device__ uint32_t Barrier(int group) const { return barrier_ + group * kBufferBytes; }

    uint32_t place_, barrier_;
  };

 private:
  static constexpr int kBytes = kItems * sizeof(Item), kBufferBytes = sizeof(Buffer);

  __device__ static uint32_t Address(const void* pointer) {
    return __cvta_generic_to_shared(pointer);
  }
  __device__ static uint32_t OnPeer(uint32_t address, int peer) {
    asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(peer));
    return address;
  }

  Buffer buffers_[2][kGroups];
};

template <int kBlocks>
__device__ void SyncCluster() {
  if (kBlocks == 1) return __syncthreads();
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

}  // namespace jax_cudnn::fused
