// How the blocks of a cluster pass values to each other, once a step.
#pragma once

#include <cstdint>

namespace jax_cudnn::fused {

// In each round, every block sends to every block and then waits for its own `kBytes`. Rounds
// alternate between two buffers. That is enough: a block can send round n + 2 only after it has
// round n + 1 from all, which each sent after it had read round n.
//
// Blocks wait only on their own cluster, which the GPU always runs at once, so nothing can
// deadlock.
template <int kBlocks, int kBytes>
class Exchange {
 public:
  __device__ explicit Exchange(uint64_t (&barriers)[2]) : barriers_(SharedAddress(barriers)) {
    if constexpr (kBlocks > 1) {
      if (threadIdx.x < 2) {
        asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(Barrier(threadIdx.x)));
      }
      SyncCluster();
    }
  }

  // A block's shared memory must outlive every send.
  __device__ ~Exchange() {
    if constexpr (kBlocks > 1) SyncCluster();
  }

  // Writes to the place in block `peer` that `to` is in this one.
  __device__ void Send(int round, int peer, uint4* to, uint4 value) const {
    if constexpr (kBlocks == 1) {
      *to = value;
    } else {
      asm volatile(
          "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32"
          " [%0], {%1, %2, %3, %4}, [%5];" ::"r"(OnPeer(SharedAddress(to), peer)),
          "r"(value.x), "r"(value.y), "r"(value.z), "r"(value.w), "r"(OnPeer(Barrier(round), peer))
          : "memory");
    }
  }

  // Opens a round. It must follow the previous round's `Wait`.
  __device__ void Expect(int round) const {
    if (kBlocks > 1 && threadIdx.x == 0) {
      asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(Barrier(round)),
                   "n"(kBytes)
                   : "memory");
    }
  }

  __device__ void Wait(int round) const {
    if constexpr (kBlocks == 1) {
      __syncthreads();
    } else {
      asm volatile(
          "{ .reg .pred done; AGAIN: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;"
          " @!done bra AGAIN; }" ::"r"(Barrier(round)),
          "r"(round >> 1 & 1)
          : "memory");
    }
  }

 private:
  __device__ uint32_t Barrier(int round) const { return barriers_ + 8 * (round & 1); }

  __device__ static uint32_t SharedAddress(const void* pointer) {
    return __cvta_generic_to_shared(pointer);
  }

  __device__ static uint32_t OnPeer(uint32_t address, int peer) {
    asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(peer));
    return address;
  }

  __device__ static void SyncCluster() {
    asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
  }

  uint32_t barriers_;
};

}  // namespace jax_cudnn::fused
