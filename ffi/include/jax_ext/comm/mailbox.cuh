// Passes packets between the blocks that have one index on each rank, with no fence or barrier.
//
// A slot holds zero until its packet arrives, so the data is its own flag and the link carries
// nothing else. Packets are scrambled, which makes a zero half rare. When there is one, a byte
// beside the slot says so. The receiver clears what it has read.
//
// Uses alternate between two sets of inboxes. Each use must trade a header with every rank. Then a
// block that starts use n + 2 knows that all have started n + 1, and so have finished clearing n.
#pragma once

#include "jax_ext/abi/workspace_layout.h"
#include "jax_ext/comm/team.cuh"

namespace jax_ext::detail {

constexpr unsigned long long kScramble = 0x9e3779b97f4a7c15;

// The whole block calls this between two uses in one kernel. As a kernel's end would, it puts this
// use's clearing, and the headers that it has seen, before the next one's stores.
__device__ __forceinline__ void end_mailbox_use() {
  __syncthreads();
  asm volatile("fence.acq_rel.sys;" ::: "memory");
}

// One use.
template <int kRanks>
class Mailbox {
 public:
  static constexpr unsigned kHeaderSlot = kInboxPackets;

  // A slot in the inbox between this rank and `peer`. One that is not `used` is skipped.
  struct Place {
    int peer;
    unsigned slot;
    bool used;
  };

  // Touches no memory.
  __device__ __forceinline__ explicit Mailbox(const BasicTeam& team)
      : team_(team), offset_(kInboxesAt + blockIdx.x * 2 * kSetBytes) {}

  // Each thread reads the number of this use and selects it. In between, its other loads can start.
  __device__ __forceinline__ unsigned next_use() const { return uses(); }
  __device__ __forceinline__ void select(unsigned use) { offset_ += use % 2 * kSetBytes; }

  // One thread calls this, once all have read the number.
  __device__ __forceinline__ void count(unsigned use) const { uses() = use + 1; }

  __device__ __forceinline__ void send(Place to, Packet packet) const {
    if (!to.used) return;
    Inbox& box = inbox(to.peer, team_.rank);
    const Packet scrambled = scramble(packet);
    store(box.slots[to.slot], scrambled);
    if (const int zeros = zero_halves(scrambled)) store(box.zero_halves[to.slot], zeros);
  }

  // Waits for all the packets at once. `place(k)` says where packets[k] comes from. The last is
  // a header.
  template <int kCount, typename Places>
  __device__ __forceinline__ void receive(Packet (&packets)[kCount], Places place) const {
    bool complete = false;
#pragma unroll 1
    for (int polls = 0; polls < kEagerPolls && !complete; ++polls) {
#pragma unroll
      for (int k = 0; k < kCount; ++k) {
        if (place(k).used) packets[k] = load(slot(place(k)));
      }
      complete = true;
#pragma unroll
      for (int k = 0; k < kCount; ++k) complete &= !place(k).used || !zero_halves(packets[k]);
    }
    if (!complete) {
      // First, since a rank that makes another call may never send the rest.
      if (const Place header = place(kCount - 1); header.used) {
        await(header);
        team_.check_call(scramble(load(slot(header))).low, header.peer);
      }
#pragma unroll
      for (int k = 0; k < kCount - 1; ++k) {
        if (place(k).used && zero_halves(packets[k])) await(place(k));
      }
#pragma unroll
      for (int k = 0; k < kCount; ++k) {
        if (place(k).used) packets[k] = load(slot(place(k)));
      }
    }
#pragma unroll
    for (int k = 0; k < kCount; ++k) {
      if (!place(k).used) continue;
      store(slot(place(k)), Packet{});
      packets[k] = scramble(packets[k]);
    }
  }

 private:
  static constexpr unsigned kInboxesAt = kBarrierBytes + sizeof(MailboxCounters);
  static constexpr unsigned kSetBytes = kRanks * sizeof(Inbox);
  static constexpr int kEagerPolls = 32;

  __device__ __forceinline__ volatile unsigned& uses() const {
    auto* counters =
        reinterpret_cast<MailboxCounters*>(team_.workspace(team_.rank) + kBarrierBytes);
    return counters->uses[blockIdx.x];
  }

  __device__ __forceinline__ Inbox& inbox(int owner, int sender) const {
    return reinterpret_cast<Inbox*>(team_.workspace(owner) + offset_)[sender];
  }

  __device__ __forceinline__ Packet& slot(Place from) const {
    return inbox(team_.rank, from.peer).slots[from.slot];
  }

  // For a late rank or a zero half: waits until the halves that read as zero were sent so.
  __device__ __forceinline__ void await(Place from) const {
    unsigned char& flags = inbox(team_.rank, from.peer).zero_halves[from.slot];
    unsigned sent;
    for (uint64_t since = 0;; team_.check_deadline(since, from.peer)) {
      asm volatile("ld.relaxed.sys.global.u8 %0, [%1];" : "=r"(sent) : "l"(&flags) : "memory");
      if (zero_halves(load(slot(from))) == sent) break;
    }
    if (sent) store(flags, 0);
  }

  static __device__ __forceinline__ Packet scramble(Packet packet) {
    return {packet.low ^ kScramble, packet.high ^ kScramble};
  }

  static __device__ __forceinline__ int zero_halves(Packet packet) {
    return (packet.low == 0) | (packet.high == 0) << 1;
  }

  // Each half is atomic. The two may arrive apart.
  static __device__ __forceinline__ Packet load(const Packet& slot) {
    Packet packet;
    asm volatile("ld.relaxed.sys.global.v2.u64 {%0, %1}, [%2];"
                 : "=l"(packet.low), "=l"(packet.high)
                 : "l"(&slot)
                 : "memory");
    return packet;
  }

  static __device__ __forceinline__ void store(Packet& slot, Packet packet) {
    asm volatile("st.relaxed.sys.global.v2.u64 [%0], {%1, %2};" ::"l"(&slot), "l"(packet.low),
                 "l"(packet.high)
                 : "memory");
  }

  static __device__ __forceinline__ void store(unsigned char& flags, int value) {
    asm volatile("st.relaxed.sys.global.u8 [%0], %1;" ::"l"(&flags), "r"(value) : "memory");
  }

  const BasicTeam& team_;
  unsigned offset_;  // Of this block's inboxes for this use, in any rank's workspace.
};

}  // namespace jax_ext::detail
