// ragged_all_to_all. The slices are laid end to end, and each warp writes an equal length of them
// into the peers' results. So all blocks have the same work, and all links are busy at once.
#include "slices.cuh"

constexpr int kUnitsInFlight = 16;

__device__ __forceinline__ int64_t running_total(int64_t value) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const int64_t earlier = __shfl_up_sync(~0u, value, distance);
    if (threadIdx.x % 32 >= distance) value += earlier;
  }
  return value;
}

__device__ __forceinline__ void copy(const Unit* from, Unit* to, int64_t length) {
#pragma unroll 1
  for (int64_t first = threadIdx.x % 32; first < length; first += 32 * kUnitsInFlight) {
    const int left = min(length - first, int64_t{32 * kUnitsInFlight});
    Unit units[kUnitsInFlight];
#pragma unroll
    for (int item = 0; item < kUnitsInFlight; ++item) {
      if (32 * item < left) units[item] = from[first + 32 * item];
    }
#pragma unroll
    for (int item = 0; item < kUnitsInFlight; ++item) {
      if (32 * item < left) to[first + 32 * item] = units[item];
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS)
    jax_ext_ragged_all_to_all(const __grid_constant__ BasicTeam team, const Unit* operand,
                              jax_ext::Shared<Unit> output, jax_ext::Shared<const int> vectors,
                              const RaggedProblem problem) {
  const Slices slices(team, vectors, problem);
  const int lane = threadIdx.x % 32;
  int64_t mine = 0;
  for (int i = lane; i < problem.slices; i += 32) mine += slices[i].length;
  const int64_t total = __shfl_sync(~0u, running_total(mine), 31);
  const int threads = gridDim.x * THREADS;
  const int64_t share = (total + threads - 1) / threads * 32;
  const int64_t begin = share * (threadIdx.x / 32 * gridDim.x + blockIdx.x), end = begin + share;

  team.sync_relaxed();
  int64_t passed = 0;
  for (int first = 0; first < problem.slices && passed < end; first += 32) {
    const Slice slice = slices[first + lane];
    const int64_t stop = passed + running_total(slice.length), start = stop - slice.length;
    const int64_t skipped = max(begin - start, int64_t{0});
    const Slice piece{slice.here + skipped, slice.there + skipped, min(stop, end) - start - skipped,
                      slice.peer};
    for_lanes(piece.length > 0, [&](int holder) {
      const auto [here, there, length, peer] = piece.of_lane(holder);
      copy(operand + here, output.on(peer) + there, length);
    });
    passed = __shfl_sync(~0u, stop, 31);
  }
  slices.check();
  team.sync();
}
