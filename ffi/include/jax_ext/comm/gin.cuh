// Puts, signals and a barrier among all ranks of a team. Include jax_ext/gin.cuh for it.
#pragma once

#include "jax_ext/abi/gin_layout.h"

namespace jax_ext {
namespace detail {

// A team's workspace, as kernels that have declared GIN use it.
class GinTeam {
 public:
  __device__ __forceinline__ explicit GinTeam(const Team& team) : team(team), basic(team) {}

  // `offset` is one of a layout in gin_layout.h.
  template <typename T = GinState>
  __device__ __forceinline__ T* at(int rank, size_t offset = 0) const {
    return reinterpret_cast<T*>(basic.workspace(rank) + BarrierBytes(team.lsa().nRanks) + offset);
  }
  __device__ __forceinline__ GinState& state() const { return *at(team.rank); }
  __device__ __forceinline__ ncclWindow_t window() const { return ncclWindow_t(state().window); }

  const Team& team;
  const BasicTeam& basic;
};

// All of a block's threads call it.
template <typename Unit>
__device__ __forceinline__ void copy_units(void* to, const void* from, size_t bytes) {
  const int threads = blockDim.x * blockDim.y * blockDim.z;
  for (size_t at = BasicTeam::thread(); at < bytes / sizeof(Unit); at += threads) {
    static_cast<Unit*>(to)[at] = static_cast<const Unit*>(from)[at];
  }
}

}  // namespace detail

// All of a block's threads make each call, with the same arguments. A peer that can be reached by
// pointer is served by stores, and any other through the network, so one kernel runs anywhere.
class Gin {
 public:
  // Each context has its own queues in the network card, and its own signals.
  __device__ __forceinline__ explicit Gin(const Team& team, int context = 0)
      : all_(team), context_(context) {
    check(unsigned(context) < all_.state().contexts &&
              (!has_network() || context < team.comm.ginContextCount),
          detail::FaultMessage::kNotDeclared);
  }
  Gin(const Gin&) = delete;
  // Once the kernel ends, what it puts from may be overwritten.
  __device__ __forceinline__ ~Gin() { await_sources(); }

  // Waits for every block of every rank. Their buffers are then ready, and they are done with
  // whatever they did before. Puts arrive by their signals, and not by this.
  __device__ __forceinline__ void barrier() const {
    detail::GinState& state = all_.state();
    cuda::atomic_ref<unsigned long long, cuda::thread_scope_device> rounds(state.rounds);
    cuda::atomic_ref<unsigned, cuda::thread_scope_device> arrived(state.arrived_blocks);
    // It stands still until this block has arrived.
    const unsigned long long round = rounds.load(cuda::memory_order_relaxed);
    gather_block();
    if (is_first()) {
      asm volatile("fence.acq_rel.sys;" ::: "memory");
      arrived.fetch_add(1, cuda::memory_order_relaxed);
    }
    if (blockIdx.x + blockIdx.y + blockIdx.z == 0) {
      await([&] {
        return arrived.load(cuda::memory_order_acquire) == gridDim.x * gridDim.y * gridDim.z;
      });
      all_.team.sync();
      meet_rail(round);
      if (is_first()) {
        arrived.store(0, cuda::memory_order_relaxed);
        rounds.store(round + 1, cuda::memory_order_release);
      }
    }
    // The first block knows which rank is late, and the watchdog bounds this wait.
    while (is_first() && rounds.load(cuda::memory_order_acquire) == round) __nanosleep(100);
    gather_block();
  }

  // Copies `count` elements from this rank's `from` to `peer`'s `to`, and then adds 1 to that
  // rank's `signal`. It reads what the block has written before. Puts may arrive in any order.
  template <typename T, typename From>
    requires cuda::std::is_same_v<T, cuda::std::remove_const_t<From>>
  __device__ __forceinline__ void put(int peer, Shared<T> to, size_t to_index, Shared<From> from,
                                      size_t from_index, size_t count, int signal) {
    const int rank = all_.team.rank;
    const size_t bytes = count * sizeof(T);
    if (!bytes) return this->signal(peer, signal);
    if (begin(peer, signal)) {
      T* target = to.on(peer) + to_index;
      const T* source = from.on(rank) + from_index;
      const bool is_aligned = (uintptr_t(target) | uintptr_t(source) | bytes) % sizeof(uint4) == 0;
      is_aligned ? detail::copy_units<uint4>(target, source, bytes)
                 : detail::copy_units<T>(target, source, bytes);
      return signal_near(peer, signal);
    }
    if (is_first()) {
      nccl().put(all_.team.world(), peer, to.window(peer), to.offset(peer) + to_index * sizeof(T),
                 from.window(rank), from.offset(rank) + from_index * sizeof(T), bytes,
                 ncclGin_WeakSignalInc{ncclGinSignal_t(signal)});
    }
    has_put_ = true;
    __syncthreads();
  }

  // Adds 1 to `peer`'s `signal`, to say that this block has come so far.
  __device__ __forceinline__ void signal(int peer, int signal) const {
    if (begin(peer, signal)) return signal_near(peer, signal);
    if (is_first()) {
      nccl().signal(all_.team.world(), peer, ncclGin_WeakSignalInc{ncclGinSignal_t(signal)});
    }
  }

  // Waits until `signal` has reached `count`, below 2^31, and takes that off again. One block at a
  // time waits for a signal, and a kernel takes all that it is sent.
  __device__ __forceinline__ void wait(int signal, unsigned count = 1) const {
    check(unsigned(signal) < all_.state().signals, detail::FaultMessage::kNotDeclared);
    // Both counts only grow, on the device, so a graph's replays and their wrapping do no harm.
    detail::Semaphore& own = semaphore(all_.team.rank, signal);
    await([&] {
      unsigned sent;
      asm volatile("ld.acquire.sys.global.u32 %0, [%1];"
                   : "=r"(sent)
                   : "l"(&own.from_near)
                   : "memory");
      if (has_network()) sent += nccl().readSignal(signal, 32);
      return sent - own.taken >= count;
    });
    if (is_first()) own.taken += count;
    gather_block();
  }

  // Waits until this block's puts have read their sources, which it may then overwrite.
  __device__ __forceinline__ void flush() {
    await_sources();
    gather_block();
  }

  // False for a team within a host that has no GIN.
  __device__ __forceinline__ bool has_network() const { return all_.state().has_network; }

  // NCCL's own, for this context. Any thread may call it.
  __device__ __forceinline__ ncclGin nccl() const {
    check(has_network(), detail::FaultMessage::kNoNetwork);
    return ncclGin(all_.team.comm, context_);
  }

 private:
  // The block's threads, for a call that need not wait for each other.
  struct Threads {
    __device__ int thread_rank() const { return detail::BasicTeam::thread(); }
    __device__ int size() const { return blockDim.x * blockDim.y * blockDim.z; }
    __device__ void sync() const {}
  };

  static __device__ __forceinline__ bool is_first() { return detail::BasicTeam::thread() == 0; }

  static __device__ __forceinline__ void gather_block() {
    detail::BasicTeam::fence_tma();
    __syncthreads();
    detail::BasicTeam::fence_tma();
  }

  __device__ __forceinline__ void check(bool holds, unsigned cause) const {
    if (!holds) all_.basic.give_up(cause, -1);
  }

  template <typename Condition>
  __device__ __forceinline__ void await(Condition holds) const {
    for (uint64_t since = 0; is_first() && !holds();) all_.basic.check_deadline(since);
  }

  __device__ __forceinline__ void await_sources() {
    if (has_put_) nccl().flush(Threads{});
    has_put_ = false;
  }

  // Whether the peer is near.
  __device__ __forceinline__ bool begin(int peer, int signal) const {
    const Team& team = all_.team;
    const bool is_on_rail = (peer - team.rank) % team.lsa().nRanks == 0;
    check(unsigned(signal) < all_.state().signals, detail::FaultMessage::kNotDeclared);
    check(
        unsigned(peer) < team.size && (team.reaches(peer) || is_on_rail || !all_.state().rail_only),
        detail::FaultMessage::kNoSuchPeer);
    gather_block();
    return team.reaches(peer);
  }

  __device__ __forceinline__ detail::GinLayout layout() const {
    return {all_.team.rail().nRanks, all_.state().signals};
  }

  __device__ __forceinline__ detail::Semaphore& semaphore(int rank, int signal) const {
    return *all_.at<detail::Semaphore>(rank, layout().semaphore(context_, signal));
  }

  __device__ __forceinline__ void signal_near(int peer, int signal) const {
    __syncthreads();
    if (!is_first()) return;
    asm volatile("red.release.sys.global.add.u32 [%0], 1;" ::"l"(&semaphore(peer, signal).from_near)
                 : "memory");
  }

  // Each rank's host has arrived, and it tells the other hosts' ranks on its rail. One of those is
  // at most a round ahead, so two signals and two words for each suffice.
  __device__ __forceinline__ void meet_rail(unsigned long long round) const {
    const ncclTeam rail = all_.team.rail();
    if (rail.nRanks == 1) return;
    const ncclGin network(all_.team.comm, 0);
    const int parity = round % 2;
    const ncclGinSignal_t signal = all_.state().signals + parity;
    const unsigned number = round + 1;
    const Threads threads;
    for (int host = threads.thread_rank(); host < rail.nRanks; host += threads.size()) {
      if (host == rail.rank) continue;
      network.putValue(rail, host, all_.window(),
                       all_.state().offset + layout().arrival(parity, rail.rank),
                       uint64_t(all_.basic.call) << 32 | number, ncclGin_WeakSignalInc{signal});
    }
    const auto* arrivals = all_.at<volatile uint64_t>(all_.team.rank, layout().arrival(parity, 0));
    auto rank_of = [&](int host) { return all_.team.rank + (host - rail.rank) * rail.stride; };
    // The words tell who is late, but only the signal says that they have all arrived whole.
    for (int host = threads.thread_rank(); host < rail.nRanks; host += threads.size()) {
      for (uint64_t since = 0; host != rail.rank && unsigned(arrivals[host]) != number;) {
        all_.basic.check_deadline(since, rank_of(host));
      }
    }
    __syncthreads();
    await([&] { return network.readSignal(signal) >= (round / 2 + 1) * (rail.nRanks - 1); });
    __syncthreads();
    for (int host = threads.thread_rank(); host < rail.nRanks; host += threads.size()) {
      if (host != rail.rank) all_.basic.check_call(arrivals[host] >> 32, rank_of(host));
    }
    __syncthreads();
  }

  detail::GinTeam all_;
  int context_;
  bool has_put_ = false;
};

}  // namespace jax_ext
