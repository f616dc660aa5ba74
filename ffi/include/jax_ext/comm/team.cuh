// The ranks of a collective kernel, and the barrier between them.
#pragma once

#include "jax_ext/abi/team_layout.h"
#include "jax_ext/sm90/fault.cuh"

namespace jax_ext::detail {

// The ranks that pass a barrier. With `has_pages` they may be more than kMaxRanks.
struct Near {
  int first, size;
  bool has_pages;
};

// `Team` without the ncclDevComm, whose headers take seconds to compile.
struct BasicTeam : TeamHeader {
  // A barrier between the blocks that have this block's index on each rank. All of a block's
  // threads call it. What they read or wrote before it, on any rank, precedes what they do after.
  // That includes TMA stores for which tma_store_wait has returned.
  __device__ __forceinline__ void sync() const { sync(all()); }
  __device__ __forceinline__ void sync(Near near) const {
    fence_tma();
    barrier<true>(near);
    fence_tma();
  }

  // A faster barrier, which does not publish this kernel's writes. Afterwards every rank's kernel
  // has started, so its buffers are ready, and has finished the loads whose values it used.
  __device__ __forceinline__ void sync_relaxed() const { barrier<false>(all()); }

  // Sets a counter, which may be in a peer's memory. All of a block's threads call it. What they
  // read or wrote before it precedes what a block does after its `wait` for this value.
  __device__ __forceinline__ void signal(unsigned* counter, unsigned value) const {
    fence_tma();
    __syncthreads();
    if (thread() == 0) {
      asm volatile("st.release.sys.global.u32 [%0], %1;" ::"l"(counter), "r"(value) : "memory");
    }
  }

  // Waits until the counter has reached `value`. It may wrap. All of a block's threads call it.
  __device__ __forceinline__ void wait(const unsigned* counter, unsigned value) const {
    uint64_t since = 0;
    for (unsigned seen, polls = 1; thread() == 0; ++polls) {
      asm volatile("ld.acquire.sys.global.u32 %0, [%1];" : "=r"(seen) : "l"(counter) : "memory");
      if (int(seen - value) >= 0) break;
      if (polls % 64 == 0) check_deadline(since);
    }
    __syncthreads();
    fence_tma();
  }

  __device__ __forceinline__ char* workspace(int peer) const {
    return first_workspace + peer * workspace_stride;
  }

  // Call in a loop that waits for `peer`, or for a rank that is not known. `since` starts at zero.
  __device__ __forceinline__ void check_deadline(uint64_t& since, int peer = -1) const {
    const uint64_t now = nanoseconds();
    if (!since) since = now;
    if (now > since + timeout_ns) give_up(FaultMessage::kLateRank, peer);
  }

  __device__ __forceinline__ void check_call(unsigned their_call, int peer) const {
    if (their_call == call) return;
    give_up(their_call == ~call ? FaultMessage::kFailedRank : FaultMessage::kOtherCall, peer);
  }

  // In place of a barrier, for a block that cannot go on. Its twins then give up too.
  __device__ __forceinline__ void fail(unsigned cause) const;

  __device__ __forceinline__ void give_up(unsigned cause, int peer) const {
    volatile FaultMessage& message = *fault_message;
    // Another block of this rank may know the reason itself.
    detail::give_up(message, cause == FaultMessage::kFailedRank ? message.hearsay : message.fault,
                    uint64_t(call) << FaultMessage::kCallShift |
                        unsigned(peer + 1) << FaultMessage::kPeerShift | cause);
  }

  static __device__ __forceinline__ int thread() {
    return (threadIdx.z * blockDim.y + threadIdx.y) * blockDim.x + threadIdx.x;
  }

  static __device__ __forceinline__ void fence_tma() {
#if __CUDA_ARCH__ >= 900
    asm volatile("fence.proxy.async.global;" ::: "memory");
#endif
  }

  template <bool kRelease>
  __device__ __forceinline__ void barrier(Near near) const;

  __device__ __forceinline__ Near all() const { return {0, size, false}; }
};

// The team's barrier in two halves, so that a block can work in between. All of its threads call
// both, and a __syncthreads() before `arrive` and after `wait` extends it to all their accesses.
class SplitBarrier {
 public:
  // It serves for any number of rounds, if the block uses no other meanwhile.
  __device__ __forceinline__ explicit SplitBarrier(const BasicTeam& team)
      : SplitBarrier(team, team.all()) {}
  __device__ __forceinline__ SplitBarrier(const BasicTeam& team, Near near)
      : team_(team), near_(near), peer_(near.first + team.thread()) {
    // The count lives on the device, so a graph's replays advance it too.
    if (takes_part()) round_ = rounds();
  }

  template <bool kRelease>
  __device__ __forceinline__ void arrive(bool has_failed = false) {
    if (!takes_part()) return;
    rounds() = ++round_;
    if (kRelease) asm volatile("fence.acq_rel.sys;" ::: "memory");
    asm volatile("st.relaxed.sys.global.u64 [%0], %1;" ::"l"(&arrival(peer_, team_.rank)),
                 "l"(uint64_t(has_failed ? ~team_.call : team_.call) << 32 | round_)
                 : "memory");
  }

  __device__ __forceinline__ void wait() const {
    if (!takes_part()) return;
    uint64_t arrival, since = 0;
    for (unsigned polls = 1;; ++polls) {
      asm volatile("ld.acquire.sys.global.u64 %0, [%1];"
                   : "=l"(arrival)
                   : "l"(&this->arrival(team_.rank, peer_))
                   : "memory");
      // A peer is at most one round behind or ahead, so this holds when the count wraps too.
      if (unsigned(arrival) != round_ - 1) break;
      if (polls % 64 == 0) team_.check_deadline(since, peer_);
    }
    // One that is ahead has checked our call.
    if (unsigned(arrival) == round_) team_.check_call(arrival >> 32, peer_);
  }

 private:
  // The lanes of a warp signal all their peers before any of them waits.
  __device__ __forceinline__ bool takes_part() const {
    return peer_ < near_.first + near_.size && peer_ != team_.rank;
  }

  __device__ __forceinline__ BarrierState& state(int owner, int rank) const {
    const int block = (blockIdx.z * gridDim.y + blockIdx.y) * gridDim.x + blockIdx.x;
    const int page = near_.has_pages ? unsigned(rank - near_.first) / kMaxRanks : 0;
    return reinterpret_cast<BarrierState*>(team_.workspace(owner))[page * kMaxTeamBlocks + block];
  }
  __device__ __forceinline__ int place(int rank) const {
    return near_.has_pages ? unsigned(rank - near_.first) % kMaxRanks : rank;
  }
  __device__ __forceinline__ unsigned long long& arrival(int owner, int rank) const {
    return state(owner, rank).arrivals[place(rank)];
  }
  __device__ __forceinline__ unsigned& rounds() const {
    return state(team_.rank, peer_).rounds[place(peer_)];
  }

  const BasicTeam& team_;
  Near near_;
  int peer_;
  unsigned round_ = 0;
};

template <bool kRelease>
__device__ __forceinline__ void BasicTeam::barrier(Near near) const {
  __syncthreads();
  SplitBarrier halves(*this, near);
  halves.arrive<kRelease>();
  halves.wait();
  __syncthreads();
}

__device__ __forceinline__ void BasicTeam::fail(unsigned cause) const {
  SplitBarrier(*this).arrive<false>(true);
  __syncthreads();
  give_up(cause, -1);
}

}  // namespace jax_ext::detail
