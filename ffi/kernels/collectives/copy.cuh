// Data movement for large messages. Each rank writes its chunks straight into its peers' results.
#pragma once

#include "jax_ext/comm/exchange.cuh"
#include "jax_ext/comm/shared.cuh"

// The chunks that a rank reads of one array.
constexpr int kLoads = SCATTERS ? kLanes : 1;

struct Leaf {
  const Packet* x;
  jax_ext::Shared<Packet> y;
  size_t packets;
};

struct Leaves {
  Leaf at[LEAVES];
};

struct Lane {
  // Ranks start at different peers, which spreads the load over the links.
  __device__ __forceinline__ Lane(const Leaf& leaf, const Routes& routes, int rank, int lane) {
    const int peer = routes.to((rank + lane) % RANKS, rank);
    source = leaf.x + (SCATTERS ? peer * leaf.packets : 0);
    target = peer < 0 ? nullptr : leaf.y.on(peer) + (PERMUTES ? 0 : rank * leaf.packets);
  }
  Lane() = default;

  const Packet* source;
  Packet* target;  // Null if the rank sends nothing.
};

// A rank that a permutation sends nothing gets zeros.
__device__ __forceinline__ void clear_unwritten(const Leaves& leaves, const Routes& routes,
                                                int rank) {
  if (routes.from(0, rank) >= 0) return;
  for (const Leaf& leaf : leaves.at) {
    for (size_t i = blockIdx.x * THREADS + threadIdx.x; i < leaf.packets;
         i += gridDim.x * THREADS) {
      leaf.y.on(rank)[i] = {};
    }
  }
}
