// Writes tokens straight into the results of the ranks that take them.
#include "jax_ext/comm/shared.cuh"
#include "spread.cuh"

// The rows that have no source. No peer writes those.
__device__ __forceinline__ void fill_with_zeros(Unit* values, float* scales, const int* sources,
                                                unsigned rows) {
  const Share share = Share::of_grid(rows);
  const unsigned lane = threadIdx.x % 32;
  // A warp's rows lie far apart, as the empty ones may all be at the end.
  for (unsigned first = share.warp; first < rows; first += 32 * share.warps) {
    const unsigned own = first + lane * share.warps;
    for (unsigned left = __ballot_sync(~0u, own < rows && sources[own] < 0); left;
         left &= left - 1) {
      const size_t row = first + (__ffs(left) - 1) * share.warps;
      for (unsigned at = lane; at < kUnits; at += 32) values[row * kUnits + at] = {};
      for (unsigned at = lane; QUANTIZES && at < kScales; at += 32) scales[row * kScales + at] = 0;
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    jax_ext_dispatch(const __grid_constant__ BasicTeam team, const T* x, const int* places,
                     const int* sources, unsigned tokens, unsigned rows,
                     jax_ext::Shared<Unit> values
#if QUANTIZES
                     ,
                     jax_ext::Shared<float> scales
#endif
    ) {
#if QUANTIZES
  auto scales_on = [&](int rank) { return scales.on(rank); };
#else
  auto scales_on = [](int) { return static_cast<float*>(nullptr); };
#endif
  team.sync_relaxed();
  spread(
      x, Share::of_grid(tokens * kUnits),
      [&](unsigned token, int rank) { return __ldg(places + size_t{token} * RANKS + rank); }, rows,
      [&](int rank) { return values.on(rank); }, scales_on);
  if (ZERO_FILLS) fill_with_zeros(values.on(team.rank), scales_on(team.rank), sources, rows);
  team.sync();
}
