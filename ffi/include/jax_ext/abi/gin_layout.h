// What follows the barriers in the workspace of a kernel that uses GIN. Part of the stored format.
#pragma once

namespace jax_ext::detail {

struct alignas(128) GinState {
  // The host writes these.
  void* window;
  unsigned long long offset;  // Of this struct in the window, on every rank.
  int signals, contexts;      // As the kernel declared them.
  bool rail_only, has_network;
  // Of the world barrier.
  unsigned arrived_blocks;
  unsigned long long rounds;
};

// A signal of jax_ext::Gin. NCCL counts what comes over the network.
struct Semaphore {
  unsigned from_near, taken;
};

// After the state of a user's kernel. Offsets count from the state.
struct GinLayout {
  static constexpr int kBarrierSignals = 2;  // They follow the user's.

  // Where a rail's `host` says that it has reached a barrier.
  constexpr unsigned long long arrival(int parity, int host) const {
    return sizeof(GinState) + 8ull * (parity * hosts + host);
  }
  constexpr unsigned long long semaphore(int context, int signal) const {
    return arrival(2, 0) + sizeof(Semaphore) * (1ull * context * signals + signal);
  }

  int hosts, signals;
};

// After the state of the built-in collectives. A rank has `lanes` links to each peer. A link has
// two slots to send from and two to receive in, and carries one piece at a time each way.
struct LinkLayout {
  static constexpr int kLeastLinks = 16, kMostContexts = 4;
  // 16 such pieces keep 50 GB/s busy for 42 us, several round trips.
  static constexpr unsigned long long kMostPieceBytes = 128 << 10, kMostBytesInFlight = 8 << 20;
  // A piece starts on a line, and its header is the packet before it.
  static constexpr int kLineBytes = 128, kHeaderBytes = 16;

  constexpr explicit LinkLayout(int ranks)
      : peers(ranks > 1 ? ranks - 1 : 1),
        lanes(peers < kLeastLinks ? kLeastLinks / peers : 1),
        links(peers * lanes),
        piece_bytes(links * kMostPieceBytes < kMostBytesInFlight
                        ? kMostPieceBytes
                        : kMostBytesInFlight / links / kLineBytes * kLineBytes) {}

  constexpr int signals() const { return 2 * links; }
  constexpr int contexts() const { return lanes < kMostContexts ? lanes : kMostContexts; }

  // The count of a link's exchanges so far.
  constexpr unsigned long long uses(int link) const { return sizeof(GinState) + 8ull * link; }
  constexpr unsigned long long piece(int link, int parity, bool is_received) const {
    const unsigned long long first = (uses(links) / kLineBytes + 2) * kLineBytes;
    return first + (4ull * link + 2 * is_received + parity) * (kLineBytes + piece_bytes);
  }
  constexpr unsigned long long bytes() const { return piece(links, 0, false) - kLineBytes; }

  int peers, lanes, links;
  unsigned long long piece_bytes;
};

}  // namespace jax_ext::detail
