// A block streams its tokens' packets to its twins, and meanwhile takes in theirs.
//
// Some warps send, in stages. Another announces each stage, as its fence lasts a round trip. The
// rest receive, and the senders join them in the end. No stage waits for what arrives, so all of
// them are one trip.
#pragma once

#include "jax_ext/comm/receive_buffers.cuh"
#include "share.cuh"

constexpr int kMostBlockTokens = 2048;  // As in launch.py.

template <int kSenders>
class Stream : public jax_ext::detail::ReceiveBuffers {
 public:
  static constexpr int kReceivers = kWarps - kSenders - 1;

  using ReceiveBuffers::ReceiveBuffers;

  // Until the twins have started, and what they wrote before `run` is here.
  __device__ __forceinline__ void await_start() { await(1); }
  __device__ __forceinline__ void await_packets(unsigned end) { await(1 + end); }

  // All threads call it, and whole warps call its arguments. `send(share)` sends a stage of the
  // `packets`. The receivers all call `prepare(thread)`, and then some warp calls `receive(job)`
  // for each of the `jobs`, in about their order. When it returns, all that the twins sent is here.
  __device__ __forceinline__ void run(unsigned packets, unsigned stage, auto send, auto prepare,
                                      unsigned jobs, auto receive) {
    constexpr int kSent = 1, kPrepared = 2, kSendersMayJoin = 3;  // Named barriers.
    __shared__ unsigned next_job;
    const unsigned warp = threadIdx.x / 32;
    const bool announces = warp == kSenders;
    if (threadIdx.x == 0) next_job = 0;
    __syncthreads();

    if (warp <= kSenders) {
      if (announces) announce(1);
#pragma unroll 1
      for (unsigned begin = 0, end; begin < packets; begin = end) {
        end = begin + min(stage, packets - begin);
        if (!announces) send(Share{begin, end, warp, kSenders});
        sync_warps<kSent, kSenders + 1>();
        if (announces) announce(1 + end);
      }
      if (!announces) sync_warps<kSendersMayJoin, kWarps - 1>();
    } else {
      if (warp == kWarps - 1) count_block();
      prepare(threadIdx.x - 32 * (kSenders + 1));
      sync_warps<kPrepared, kReceivers>();
      asm volatile("barrier.arrive %0, %1;" ::"n"(kSendersMayJoin), "n"(THREADS - 32) : "memory");
    }

    if (announces) await_packets(packets);
#pragma unroll 1
    while (!announces) {
      unsigned job = 0;
      if (threadIdx.x % 32 == 0) job = atomicAdd(&next_job, 1);
      if ((job = __shfl_sync(~0u, job, 0)) >= jobs) break;
      receive(job);
    }
    __syncthreads();
    if (announces) clear_flags();
  }

 private:
  template <int kBarrier, int kCount>
  static __device__ __forceinline__ void sync_warps() {
    asm volatile("barrier.sync %0, %1;" ::"n"(kBarrier), "n"(32 * kCount) : "memory");
  }
};
