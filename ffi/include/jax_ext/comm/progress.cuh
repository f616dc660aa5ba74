// Counters by which any block tells any block of another rank how much data has arrived.
//
// A kernel passes a team barrier before it writes one. The owner's previous kernel has then ended,
// and has left its counters at zero. For that, the owner must await every counter's last value.
#pragma once

#include "jax_ext/abi/workspace_layout.h"
#include "jax_ext/comm/team.cuh"

namespace jax_ext::detail {

template <int kRanks>
class Progress {
 public:
  __device__ __forceinline__ explicit Progress(const BasicTeam& team) : team_(team) {}

  // Both publish the writes that precede the call, on this thread or through a barrier.
  //
  // The last of `senders` calls sets the counter to 1. They count each other in their own rank's
  // memory, since PCIe may carry no atomics.
  __device__ __forceinline__ void arrive(int peer, int slot, unsigned senders) const {
    unsigned before;
    asm volatile("fence.acq_rel.sys; atom.acquire.gpu.global.inc.u32 %0, [%1], %2;"
                 : "=r"(before)
                 : "l"(&counters(team_.rank).finished_senders[slot][peer]), "r"(senders - 1)
                 : "memory");
    if (before == senders - 1) set(peer, slot, 1);
  }
  __device__ __forceinline__ void set(int peer, int slot, unsigned value) const {
    asm volatile("st.release.sys.global.u32 [%0], %1;" ::"l"(&sent_to(peer, slot)), "r"(value)
                 : "memory");
  }

  __device__ __forceinline__ void await(int sender, int slot, unsigned value) const {
    const unsigned* counter = &counters(team_.rank).counts[slot][sender];
    for (uint64_t since = 0;; team_.check_deadline(since, sender)) {
      unsigned seen;
      asm volatile("ld.acquire.sys.global.u32 %0, [%1];" : "=r"(seen) : "l"(counter) : "memory");
      if (seen >= value) return;
      __nanosleep(kPollNanoseconds);
    }
  }

  // One warp of each block calls this after the block's last `await`. The last clears the `slots`.
  __device__ __forceinline__ void finish(int slots) const {
    ProgressCounters& mine = counters(team_.rank);
    const int lane = threadIdx.x % 32;
    unsigned before = 0;
    __syncwarp();
    if (lane == 0) {
      asm volatile("atom.acq_rel.gpu.global.inc.u32 %0, [%1], %2;"
                   : "=r"(before)
                   : "l"(&mine.finished_blocks), "r"(gridDim.x - 1)
                   : "memory");
    }
    __syncwarp();
    if (__shfl_sync(~0u, before, 0) != gridDim.x - 1) return;
#pragma unroll 1
    for (int i = lane; i < slots * kRanks; i += 32) mine.counts[i / kRanks][i % kRanks] = 0;
  }

 private:
  static constexpr unsigned kPollNanoseconds = 500;

  __device__ __forceinline__ ProgressCounters& counters(int owner) const {
    return *reinterpret_cast<ProgressCounters*>(team_.workspace(owner) + kBarrierBytes +
                                                MailboxBytes(kRanks));
  }

  __device__ __forceinline__ unsigned& sent_to(int peer, int slot) const {
    return counters(peer).counts[slot][team_.rank];
  }

  const BasicTeam& team_;
};

}  // namespace jax_ext::detail
