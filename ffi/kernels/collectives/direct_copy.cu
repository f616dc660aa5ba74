// Copies through registers, for a call that has the GPU to itself.
#include "copy.cuh"

__device__ __forceinline__ void send(const Leaf& leaf, const Routes& routes, int rank) {
  Lane lanes[kLanes];
#pragma unroll
  for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = {leaf, routes, rank, lane};
  const size_t packets = leaf.packets;
  const unsigned threads = gridDim.x * THREADS;
  for (size_t first = blockIdx.x * THREADS + threadIdx.x; first < packets;
       first += ITEMS * threads) {
    Packet parts[ITEMS][kLoads];
#pragma unroll
    for (int item = 0; item < ITEMS; ++item) {
      const size_t i = first + item * threads;
#pragma unroll
      for (int lane = 0; lane < kLoads; ++lane) {
        parts[item][lane] = load_if(i < packets, lanes[lane].source + i);
      }
    }
#pragma unroll
    for (int item = 0; item < ITEMS; ++item) {
      const size_t i = first + item * threads;
#pragma unroll
      for (int lane = 0; lane < kLanes; ++lane) {
        store_if(i < packets, lanes[lane].target + i, parts[item][lane % kLoads]);
      }
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS)
    KERNEL(const __grid_constant__ BasicTeam team, const __grid_constant__ Leaves leaves,
           const __grid_constant__ Routes routes) {
  team.sync_relaxed();
  if (routes.to(0, team.rank) >= 0) {
#pragma unroll 1
    for (const Leaf& leaf : leaves.at) send(leaf, routes, team.rank);
  }
  clear_unwritten(leaves, routes, team.rank);
  team.sync();
}
