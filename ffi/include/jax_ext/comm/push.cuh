// Ranks push their chunks into each other's mailboxes. That is one trip over the link, or two with
// SHARES_RESULT, and touches no peer's buffer.
#pragma once

#include "jax_ext/comm/exchange.cuh"
#include "jax_ext/comm/mailbox.cuh"

// What one block takes of every chunk: `count` packets, and no block more than `most`.
struct Portion {
  unsigned count, most;
};

// Row y of the block's threads serves lane y, which keeps each thread's work short whatever the
// number of ranks. `load(slot)` gives a packet of that lane's chunk, or zeros past the portion.
// `meanwhile()` runs while they travel, and `store(lane, slot, packet)` takes the results.
// Reductions need `reduce(terms)`, and `arrived`: [RANKS][portion.most] in shared memory.
//
// The kernel may start before the one ahead of it has ended, which hides part of the launch. It
// does not let the next one start early: XLA's kernels may load their operands before they wait for
// it.
template <typename Load, typename Meanwhile, typename Reduce, typename Store>
__device__ __forceinline__ void push(const BasicTeam& team, const Routes& routes, Portion portion,
                                     Packet* arrived, Load load, Meanwhile meanwhile, Reduce reduce,
                                     Store store) {
  using Mailbox = jax_ext::detail::Mailbox<RANKS>;
  const unsigned count = portion.count;
  const int lane = threadIdx.y, thread = lane * blockDim.x + threadIdx.x;
  const int to = routes.to(lane, team.rank), from = routes.from(lane, team.rank);
  auto slot = [](int item) { return threadIdx.x + item * blockDim.x; };
  // A thread has ITEMS packets of data, and then the header, which the first threads trade.
  auto place = [&](int peer, int item, bool again) {
    Mailbox::Place at{peer, slot(item) + again * portion.most, slot(item) < count && peer >= 0};
    if (item == ITEMS) at = {thread, Mailbox::kHeaderSlot, thread < RANKS && !again};
    at.used &= at.peer != team.rank;
    return at;
  };

  Mailbox mailbox(team);
  Packet parts[ITEMS + 1];
  auto send = [&](bool again) {
#pragma unroll
    for (int item = 0; item <= ITEMS; ++item) mailbox.send(place(to, item, again), parts[item]);
  };
  auto receive = [&](bool again) {
    mailbox.receive(parts, [&](int item) { return place(from, item, again); });
  };

  asm volatile("griddepcontrol.wait;" ::: "memory");
  const unsigned use = mailbox.next_use();
#pragma unroll
  for (int item = 0; item < ITEMS; ++item) parts[item] = load(slot(item));
  parts[ITEMS] = {team.call, 0};
  mailbox.select(use);
  send(false);
  meanwhile();
  __syncthreads();  // Every thread has read the count.
  if (thread == 0) mailbox.count(use);
  receive(false);
  team.check_call(parts[ITEMS].low, thread);

  if constexpr (REDUCES) {
#pragma unroll
    for (int item = 0; item < ITEMS; ++item) {
      if (slot(item) < count) arrived[lane * portion.most + slot(item)] = parts[item];
    }
    __syncthreads();
    for (unsigned at = thread; at < count; at += blockDim.x * RANKS) {
      Packet terms[RANKS];
#pragma unroll
      for (int rank = 0; rank < RANKS; ++rank) terms[rank] = arrived[rank * portion.most + at];
      if constexpr (SHARES_RESULT) {
        arrived[at] = reduce(terms);
      } else {
        store(0, at, reduce(terms));
      }
    }
    if constexpr (!SHARES_RESULT) return;
    __syncthreads();
#pragma unroll
    for (int item = 0; item < ITEMS; ++item) {
      if (slot(item) < count) parts[item] = arrived[slot(item)];
    }
    send(true);
    receive(true);
  }
#pragma unroll
  for (int item = 0; item < ITEMS; ++item) {
    if (slot(item) >= count) break;
    store(lane, slot(item), from < 0 ? Packet{} : parts[item]);
  }
}
