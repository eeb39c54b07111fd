// How cell warps and product warps hand values to each other, once a step for each group.
#pragma once

#include "fused/pack.cuh"

namespace jax_cudnn::fused {

// Each group's message is `kItems` items. Steps alternate between two buffers. That is enough, since
// the two kinds of warp wait for each other in turn: none can send step n + 2 until all have read n.
//
// With `kBlocks` above 1, all blocks of the cluster write part of each block's message. They wait
// only on their own cluster, which the GPU always runs at once, so nothing can deadlock. Within one
// block, `kParties` threads send or receive, and `kId` tells its two channels apart.
template <typename Item, int kItems, int kGroups, int kBlocks, int kId, int kParties>
class Channel {
  struct alignas(128) Buffer {
    Item items[kItems];
    uint64_t barrier;
  };

 public:
  // The cluster must synchronise between this and the first `Send`.
  __device__ void Open() {
    if constexpr (kBlocks > 1) {
      if (threadIdx.x >= 2 * kGroups) return;
      asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(Address(&buffers_[threadIdx.x % 2][threadIdx.x / 2].barrier)));
    }
  }

  // One thread's end. It carries its addresses from step to step, which keeps the compiler from
  // working them out again while other warps wait.
  class Port {
   public:
    // The thread's own place is `offset` bytes into the message.
    __device__ Port(Channel& channel, unsigned offset)
        : place_(Address(channel.buffers_) + offset), barrier_(Address(channel.buffers_) + kBytes) {}

    // These reach the same place, `item` items further on.
    template <typename T, int N>
    __device__ Pack<T, N> Read(int group, int item = 0) const {
      return Pack<T, N>::LoadShared(Place(group, item));
    }

    template <typename T, int N>
    __device__ void Write(int group, int item, const Pack<T, N>& values) const {
      values.StoreShared(Place(group, item));
    }

    // Writes 16 bytes, as vector `n` from there on, in block `peer`.
    template <typename T, int N>
    __device__ void Send(int group, int peer, int item, int n, const Pack<T, N>& values) const {
      const uint32_t to = Place(group, item) + 16 * n;
      const auto& [x, y, z, w] = values.words;
      if constexpr (kBlocks == 1) {
        values.StoreShared(to);
      } else {
        asm volatile(
            "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32"
            " [%0], {%1, %2, %3, %4}, [%5];" ::"r"(OnPeer(to, peer)),
            "r"(x), "r"(y), "r"(z), "r"(w), "r"(OnPeer(Barrier(group), peer))
            : "memory");
      }
    }
#ifdef DIRECT
  __device__ void Send(int group, int peer, uint32_t x) {
    asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %1, [%2];" ::"r"(OnPeer(Place(group, 0), peer)), "r"(x), "r"(OnPeer(Barrier(group), peer)) : "memory");
  }
  __device__ void Send(int group, int peer, uint32_t x, uint32_t y) {
    asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v2.b32 [%0], {%1, %2}, [%3];" ::"r"(OnPeer(Place(group, 0), peer)), "r"(x), "r"(y), "r"(OnPeer(Barrier(group), peer)) : "memory");
  }
#endif

    // Every sender calls this after its last write. In a cluster, bytes are counted as they land.
    __device__ void Finish(int group) const {
      if constexpr (kBlocks == 1) {
        asm volatile("bar.arrive %0, %1;" ::"r"(1 + 2 * group + kId), "n"(kParties) : "memory");
      }
    }

    // Exactly one of a block's receivers is the leader.
    __device__ void Wait(int group, int step, bool is_leader) const {
      if constexpr (kBlocks == 1) {
        asm volatile("bar.sync %0, %1;" ::"r"(1 + 2 * group + kId), "n"(kParties) : "memory");
      } else {
        asm volatile(
            "{ .reg .pred p; setp.ne.b32 p, %2, 0;"
            " @p mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %3;"
            " AGAIN: mbarrier.try_wait.parity.shared::cta.b64 p, [%0], %1; @!p bra AGAIN; }" ::"r"(Barrier(group)),
            "r"(step >> 1 & 1), "r"(int{is_leader}), "n"(kBytes)
            : "memory");
      }
    }

    __device__ void Leave(int step) {
      const int jump = (step & 1 ? -kGroups : kGroups) * kBufferBytes;
      place_ += jump, barrier_ += jump;
    }

   private:
    __device__ uint32_t Place(int group, int item) const { return place_ + group * kBufferBytes + item * int{sizeof(Item)}; }
    __device__ uint32_t Barrier(int group) const { return barrier_ + group * kBufferBytes; }

    uint32_t place_, barrier_;
  };

 private:
  static constexpr int kBytes = kItems * sizeof(Item), kBufferBytes = sizeof(Buffer);

  __device__ static uint32_t Address(const void* pointer) { return __cvta_generic_to_shared(pointer); }
  __device__ static uint32_t OnPeer(uint32_t address, int peer) {
    asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(peer));
    return address;
  }

  Buffer buffers_[2][kGroups];
};

__device__ inline void SyncCluster() {
  asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

}  // namespace jax_cudnn::fused
