// Reductions of large messages. Each rank reads one chunk from every rank's buffer and reduces it.
// With SHARES_RESULT it writes that back to all of them, in place, and otherwise to its own `y`.
#include "elements.cuh"
#include "jax_ext/comm/exchange.cuh"
#include "jax_ext/comm/shared.cuh"

struct Leaf {
  jax_ext::Shared<Packet> x;
  Packet* y;
  size_t whole;  // The whole packets of x.
  size_t packets;
  unsigned short tail_bytes, element;
};

struct Leaves {
  Leaf at[LEAVES];
};

template <typename Element>
__device__ __forceinline__ void reduce_chunk(const Leaf& leaf, int own_rank) {
  Packet* buffers[RANKS];
#pragma unroll
  for (int rank = 0; rank < RANKS; ++rank) buffers[rank] = leaf.x.on(rank);
  const size_t begin = own_rank * leaf.packets, end = min(begin + leaf.packets, leaf.whole);
  const unsigned thread = blockIdx.x * THREADS + threadIdx.x, threads = gridDim.x * THREADS;

  for (size_t first = begin + thread; first < end; first += ITEMS * threads) {
    Packet parts[ITEMS][RANKS];
#pragma unroll
    for (int item = 0; item < ITEMS; ++item) {
      const size_t i = first + item * threads;
#pragma unroll
      for (int rank = 0; rank < RANKS; ++rank)
        parts[item][rank] = load_if(i < end, buffers[rank] + i);
    }
#pragma unroll
    for (int item = 0; item < ITEMS; ++item) {
      const size_t i = first + item * threads;
      const Packet result = reduce<Element>(parts[item]);
      if constexpr (SHARES_RESULT) {
#pragma unroll
        for (int rank = 0; rank < RANKS; ++rank) store_if(i < end, buffers[rank] + i, result);
      } else {
        store_if(i < end, leaf.y + (i - begin), result);
      }
    }
  }
  if (HAS_TAILS && own_rank == RANKS - 1 && thread == 0) {
    Packet parts[RANKS];
#pragma unroll
    for (int rank = 0; rank < RANKS; ++rank) {
      parts[rank] = load_tail(buffers[rank] + leaf.whole, leaf.tail_bytes);
    }
    const Packet result = reduce<Element>(parts);
#pragma unroll
    for (int rank = 0; rank < RANKS; ++rank) {
      store_tail(buffers[rank] + leaf.whole, leaf.tail_bytes, result);
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS)
    KERNEL(const __grid_constant__ BasicTeam team, const __grid_constant__ Leaves leaves) {
  team.sync_relaxed();
#pragma unroll 1
  for (const Leaf& leaf : leaves.at) {
    with_element(leaf.element,
                 [&]<typename Element>(Element) { reduce_chunk<Element>(leaf, team.rank); });
  }
  // Once all our blocks pass this, no rank touches our buffers again.
  if constexpr (SHARES_RESULT) {
    team.sync();
  } else {
    team.sync_relaxed();
  }
}
