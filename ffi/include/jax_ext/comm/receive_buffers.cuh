// Carries large messages in one trip, between the blocks that have one index on each rank.
//
// Kernels take turns on two buffers. A rank that starts its kernel n + 2 has had a flag from every
// peer's kernel n + 1. So their kernels n have ended, and nobody still reads that buffer. Such a
// kernel must therefore not start early.
#pragma once

#include "jax_ext/abi/workspace_layout.h"
#include "jax_ext/comm/team.cuh"

namespace jax_ext::detail {

// All of a block's threads make one, write to the peers' buffers, and call `exchange` once.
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

  // Afterwards this rank's buffer has what the block's twins wrote before.
  __device__ __forceinline__ void exchange() const {
    __syncthreads();
    ReceiveState& own = state(team_.rank);
    if (const int peer = threadIdx.x; peer < team_.size) {
      uint64_t flag = uint64_t(team_.call) << 32 | 1;
      asm volatile("st.release.sys.global.u64 [%0], %1;" ::"l"(
                       &state(peer).flags[parity_][blockIdx.x][team_.rank]),
                   "l"(flag)
                   : "memory");
      unsigned long long& theirs = own.flags[parity_][blockIdx.x][peer];
      for (uint64_t since = 0;; team_.check_deadline(since, peer)) {
        asm volatile("ld.acquire.sys.global.u64 %0, [%1];" : "=l"(flag) : "l"(&theirs) : "memory");
        if (flag) break;
      }
      team_.check_call(flag >> 32, peer);
      theirs = 0;
    }
    // The last block turns the parity. It lives on the device, so a graph's replays do that too.
    if (threadIdx.x == 32) {
      unsigned before;
      asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
                   : "=r"(before)
                   : "l"(&own.finished_blocks), "r"(gridDim.x - 1)
                   : "memory");
      if (before == gridDim.x - 1) own.parity = parity_ ^ 1;
    }
    __syncthreads();
  }

 private:
  __device__ __forceinline__ ReceiveState& state(int rank) const {
    return *reinterpret_cast<ReceiveState*>(team_.workspace(rank));
  }

  const BasicTeam& team_;
  const unsigned parity_;
  const size_t offset_;
};

}  // namespace jax_ext::detail
