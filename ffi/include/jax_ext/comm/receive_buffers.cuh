// Carries large messages in one trip, between the blocks that have one index on each rank.
//
// Kernels take turns on two buffers. A rank that starts its kernel n + 2 has had a flag from every
// peer's kernel n + 1. So their kernels n have ended, and nobody still reads that buffer. Such a
// kernel must therefore not start early.
#pragma once

#include "jax_ext/abi/workspace_layout.h"
#include "jax_ext/comm/team.cuh"

namespace jax_ext::detail {

// Each of a block's threads makes one. Whole warps call its methods, and lane r serves rank r.
class ReceiveBuffers {
 public:
  __device__ __forceinline__ ReceiveBuffers(const BasicTeam& team, size_t bytes)
      : team_(team),
        parity_(state(team.rank).parity),
        offset_(sizeof(ReceiveState) + parity_ * bytes) {}

  template <typename T>
  __device__ __forceinline__ T* on(int rank, size_t offset = 0) const {
    return reinterpret_cast<T*>(team_.workspace(rank) + offset_ + offset);
  }

  // Publishes what was written before it, also through a barrier. It is always the same warp that
  // calls this, and `progress` grows from 1.
  __device__ __forceinline__ void announce(unsigned progress) const {
    if (peer() < team_.size) {
      asm volatile("st.release.sys.global.u64 [%0], %1;" ::"l"(&flag(peer(), team_.rank)),
                   "l"(uint64_t(team_.call) << 32 | progress)
                   : "memory");
    }
    __syncwarp();
  }

  // Waits until the block's twins have all announced so much.
  __device__ __forceinline__ void await(unsigned progress) {
    for (uint64_t since = 0; peer() < team_.size && seen_ < progress;) {
      uint64_t word;
      asm volatile("ld.acquire.sys.global.u64 %0, [%1];"
                   : "=l"(word)
                   : "l"(&flag(team_.rank, peer()))
                   : "memory");
      if (word) team_.check_call(word >> 32, peer());
      if ((seen_ = word) < progress) team_.check_deadline(since, peer());
    }
    __syncwarp();
  }

  // One warp calls this, after a barrier that follows the making of all the block's objects. The
  // last block turns the parity. That lives on the device, so a graph's replays turn it too.
  __device__ __forceinline__ void count_block() const {
    if (peer()) return;
    ReceiveState& own = state(team_.rank);
    unsigned before;
    asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
                 : "=r"(before)
                 : "l"(&own.finished_blocks), "r"(gridDim.x - 1)
                 : "memory");
    if (before == gridDim.x - 1) own.parity = parity_ ^ 1;
  }

  // One warp calls this, once it has seen the twins' last flags and no other warp waits any more.
  __device__ __forceinline__ void clear_flags() const {
    if (peer() < team_.size) flag(team_.rank, peer()) = 0;
  }

 private:
  static __device__ __forceinline__ int peer() { return threadIdx.x % 32; }

  __device__ __forceinline__ ReceiveState& state(int rank) const {
    return *reinterpret_cast<ReceiveState*>(team_.workspace(rank));
  }
  __device__ __forceinline__ unsigned long long& flag(int owner, int sender) const {
    return state(owner).flags[parity_][blockIdx.x][sender];
  }

  const BasicTeam& team_;
  const unsigned parity_;
  const size_t offset_;
  unsigned seen_ = 0;
};

}  // namespace jax_ext::detail
