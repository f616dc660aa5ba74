// Data movement among any number of ranks on any hosts. Each sends its chunks straight to their
// owners, in pieces that take turns on a peer's lanes. One cubin serves all shapes.
#include "exchange.h"
#include "links.cuh"

// What a rank trades with one other, in packets.
struct Trade {
  // `table` has a row for sending and one for receiving. With kSized they hold the rows for each
  // peer, and with kPermute each rank's peer or -1.
  __device__ Trade(const Exchange& exchange, const int* table, int rank, int ranks, int peer) {
    sent = received = exchange.packets;
    from = exchange.kind == kAllToAll || exchange.kind == kSized ? peer * exchange.packets : 0;
    to = exchange.kind == kPermute ? 0 : peer * exchange.packets;
    if (exchange.kind == kSized) {
      // Rows that are not whole bytes count as a little more.
      auto packets = [&](int rows) {
        return min(exchange.packets, (rows * exchange.row_bytes + 15) / 16);
      };
      sent = packets(table[peer]), received = packets(table[ranks + peer]);
    } else if (exchange.kind == kPermute) {
      sent *= table[rank] == peer, received *= table[ranks + rank] == peer;
    }
  }

  long long sent, received, from, to;
};

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    jax_ext_network_copy(const __grid_constant__ jax_ext::Team team, const void* x_bytes,
                         const int* table, void* y_bytes, const Exchange exchange) {
  const auto* x = static_cast<const Packet*>(x_bytes);
  auto* y = static_cast<Packet*>(y_bytes);
  const LinkLayout layout(team.size);
  const long long piece = layout.piece_bytes / sizeof(Packet);
  auto part = [&](long long packets, long long start) {
    return int(max(min(packets - start, piece), 0ll));
  };

  Trade own(exchange, table, team.rank, team.size, team.rank);
  // A rank that a permutation sends nothing gets zeros.
  const bool clears = exchange.kind == kPermute && table[team.size + team.rank] < 0;
  if (clears) own.received = exchange.packets;

  for (long long round = 0;; ++round) {
    // Both ends of a link count the same pieces on it.
    auto on_busy_links = [&](auto step) {
      bool has_any = false;
#pragma unroll 1
      for (int number = blockIdx.x; number < layout.links; number += gridDim.x) {
        const Link link(team, layout, number);
        const Trade trade(exchange, table, team.rank, team.size, link.peer);
        const long long start = (round * layout.lanes + link.lane) * piece;
        if (start >= max(trade.sent, trade.received)) continue;
        step(link, trade, start);
        has_any = true;
      }
      return has_any;
    };
    // Every send of a round comes before its waits, so no order of blocks or links can deadlock.
    const bool has_sent = on_busy_links([&](const Link& link, const Trade& trade, long long start) {
      const int count = part(trade.sent, start);
      link.send(count, [&](Packet* slot) { copy_packets(slot, x + trade.from + start, count); });
    });
    const long long start = (round * gridDim.x + blockIdx.x) * piece;
    if (!has_sent && start >= own.received) return;
    copy_packets(y + own.to + start, clears ? nullptr : x + own.from + start,
                 part(own.received, start));
    on_busy_links([&](const Link& link, const Trade& trade, long long start) {
      link.receive([&](const Packet* slot) {
        copy_packets(y + trade.to + start, slot, part(trade.received, start));
      });
    });
  }
}
