// Carries pieces between any two ranks, through slots in their workspaces.
//
// On a link both ends send a piece, perhaps an empty one, and then receive one. So a peer's piece
// also says that it has emptied the slots of two exchanges ago, at both ends. That takes no
// barrier, no flush and no further message, and nothing depends on the order in which puts arrive.
#pragma once

#include "jax_ext/comm/packets.cuh"
#include "jax_ext/gin.cuh"

using jax_ext::detail::LinkLayout;

// So many neighbouring threads call it. With a null `from` it writes zeros.
template <int kThreads = THREADS>
__device__ __forceinline__ void copy_packets(Packet* to, const Packet* from, int count) {
  constexpr int kItems = 8;
  for (int first = threadIdx.x % kThreads; first < count; first += kItems * kThreads) {
    Packet packets[kItems];
#pragma unroll
    for (int item = 0; item < kItems; ++item) {
      const int at = first + item * kThreads;
      packets[item] = load_if(from && at < count, from + at);
    }
#pragma unroll
    for (int item = 0; item < kItems; ++item) {
      const int at = first + item * kThreads;
      store_if(at < count, to + at, packets[item]);
    }
  }
}

// One block at a time uses a link, and all its threads make each call.
class Link {
 public:
  // Links are numbered by distance, so ranks start at different peers.
  __device__ __forceinline__ Link(const jax_ext::Team& team, const LinkLayout& layout, int number)
      : lane(number / layout.peers),
        peer((team.rank + 1 + number % layout.peers) % team.size),
        all_(team),
        layout_(layout),
        number_(number) {}

  // `fill(piece)` writes the piece's `count` packets.
  __device__ __forceinline__ void send(int count, auto fill) const {
    const jax_ext::Team& team = all_.team;
    const uint64_t uses = this->uses(),
                   header = uint64_t(all_.basic.call) << 32 | unsigned(uses + 1);
    const int parity = uses % 2, theirs = (lane + 1) * layout_.peers - 1 - number_ % layout_.peers;
    const size_t target = layout_.piece(theirs, parity, true);
    const size_t source = layout_.piece(number_, parity, false);
    const bool is_near = team.reaches(peer);
    Packet* piece = is_near ? all_.at<Packet>(peer, target) : all_.at<Packet>(team.rank, source);
    fill(piece);
    __syncthreads();
    if (threadIdx.x != 0) return;
    asm volatile("st.release.sys.global.u64 [%0], %1;" ::"l"(piece - 1), "l"(header) : "memory");
    if (is_near) return;
    const size_t start = all_.state().offset - LinkLayout::kHeaderBytes;
    network().put(team.world(), peer, all_.window(), start + target, all_.window(), start + source,
                  (1 + count) * sizeof(Packet), ncclGin_WeakSignalInc{signal(theirs, parity)});
  }

  __device__ __forceinline__ void receive(auto empty) const {
    const uint64_t uses = this->uses();
    const Packet* piece = all_.at<Packet>(all_.team.rank, layout_.piece(number_, uses % 2, true));
    auto header = [&] {
      uint64_t word;
      asm volatile("ld.acquire.sys.global.u64 %0, [%1];" : "=l"(word) : "l"(piece - 1) : "memory");
      return word;
    };
    if (threadIdx.x == 0) {
      for (uint64_t since = 0; all_.team.reaches(peer)
                                   ? unsigned(header()) != unsigned(uses + 1)
                                   : network().readSignal(signal(number_, uses % 2)) <= uses / 2;) {
        all_.basic.check_deadline(since, peer);
      }
      all_.basic.check_call(header() >> 32, peer);
    }
    __syncthreads();
    if (threadIdx.x == 0) this->uses() = uses + 1;
    empty(piece);
    __syncthreads();
  }

  const int lane, peer;

 private:
  static __device__ __forceinline__ ncclGinSignal_t signal(int link, int parity) {
    return 2 * link + parity;
  }

  // The count lives on the device, so a graph's replays advance it too.
  __device__ __forceinline__ uint64_t& uses() const {
    return *all_.at<uint64_t>(all_.team.rank, layout_.uses(number_));
  }

  __device__ __forceinline__ ncclGin network() const {
    return ncclGin(all_.team.comm, lane % all_.team.comm.ginContextCount);
  }

  jax_ext::detail::GinTeam all_;
  const LinkLayout& layout_;
  int number_;
};
