// Every built-in collective, for small messages. The arrays' chunks are cut into pieces, which are
// dealt to the blocks in turn.
#include "elements.cuh"
#include "jax_ext/comm/push.cuh"

struct Leaf {
  const Packet* x;
  Packet* y;
  unsigned whole;  // The whole packets of the larger of x and y.
  unsigned packets, first_piece;
  unsigned short tail_bytes, element;
};

struct Leaves {
  __device__ __forceinline__ const Leaf& of(unsigned piece) const {
    int low = 0;
    for (int high = LEAVES; high - low > 1;) {
      const int middle = (low + high) / 2;
      (at[middle].first_piece <= piece ? low : high) = middle;
    }
    return at[low];
  }

  Leaf at[LEAVES];
  unsigned pieces, piece_packets;
};

extern "C" __global__ void __launch_bounds__(THREADS, 2)
    KERNEL(const __grid_constant__ BasicTeam team, const __grid_constant__ Leaves leaves,
           const __grid_constant__ Routes routes) {
  extern __shared__ Packet arrived[];
  for (unsigned piece = blockIdx.x;;) {
    const Leaf& leaf = leaves.of(piece);
    const unsigned first = (piece - leaf.first_piece) * leaves.piece_packets;
    const unsigned count = min(leaves.piece_packets, leaf.packets - first);
    auto load = [&](unsigned slot) {
      const unsigned i = (SCATTERS ? threadIdx.y * leaf.packets : 0) + first + slot;
      const Packet packet = load_if(slot < count && i < leaf.whole, leaf.x + i);
      return HAS_TAILS && i == leaf.whole ? load_tail(leaf.x + i, leaf.tail_bytes) : packet;
    };
    auto sum = [&](const Packet(&terms)[RANKS]) {
      return with_element(leaf.element,
                          [&]<typename Element>(Element) { return reduce<Element>(terms); });
    };
    auto store = [&](int lane, unsigned slot, Packet packet) {
      const unsigned i = lane * leaf.packets + first + slot;
      store_if(i < leaf.whole, leaf.y + i, packet);
      if (HAS_TAILS && i == leaf.whole) store_tail(leaf.y + i, leaf.tail_bytes, packet);
    };
    push(team, routes, {count, leaves.piece_packets}, arrived, load, [] {}, sum, store);
    if (LEAVES == 1 || (piece += gridDim.x) >= leaves.pieces) return;
    jax_ext::detail::end_mailbox_use();
  }
}
