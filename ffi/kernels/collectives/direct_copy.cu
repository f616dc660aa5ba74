// Data movement for large messages. Each rank writes its chunks straight into its peers' results.
#include "host_route.cuh"
#include "jax_ext/comm/exchange.cuh"
#include "jax_ext/comm/shared.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
    KERNEL(const __grid_constant__ BasicTeam team, const Packet* x, jax_ext::Shared<Packet> y,
           size_t packets, const __grid_constant__ Routes routes) {
  constexpr int kLoads = SCATTERS ? kLanes : 1;
  const Packet* sources[kLanes];
  Packet* targets[kLanes];
#pragma unroll
  for (int lane = 0; lane < kLanes; ++lane) {
    // Ranks start at different peers, which spreads the load over the links.
    const int peer = routes.to((team.rank + lane) % RANKS, team.rank);
    sources[lane] = x + (SCATTERS ? peer * packets : 0);
    targets[lane] = peer < 0 ? nullptr : y.on(peer) + (PERMUTES ? 0 : team.rank * packets);
  }
  Packet* const unwritten = routes.from(0, team.rank) < 0 ? y.on(team.rank) : nullptr;

  team.sync_relaxed();
  const unsigned threads = gridDim.x * THREADS;
  for (size_t first = blockIdx.x * THREADS + threadIdx.x; first < packets;
       first += ITEMS * threads) {
    Packet parts[ITEMS][kLoads];
#pragma unroll
    for (int item = 0; item < ITEMS; ++item) {
      const size_t i = first + item * threads;
#pragma unroll
      for (int lane = 0; lane < kLoads; ++lane) {
        parts[item][lane] = load_if(i < packets, sources[lane] + i);
      }
    }
#pragma unroll
    for (int item = 0; item < ITEMS; ++item) {
      const size_t i = first + item * threads;
#pragma unroll
      for (int lane = 0; lane < kLanes; ++lane) {
        store_if(i < packets && (!PERMUTES || targets[lane]), targets[lane] + i,
                 parts[item][lane % kLoads]);
      }
      if (PERMUTES) store_if(i < packets && unwritten, unwritten + i, {});
    }
  }
  team.sync();
}
