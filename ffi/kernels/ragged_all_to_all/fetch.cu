// The transpose of ragged_all_to_all. Each row of the result is the sum of the peers' rows to which
// it was sent, in the order of the slices. Reading needs only this rank's own offsets, and is right
// for a row that was sent twice or never.
#include "slices.cuh"

constexpr int kItems = 8, kSpan = 32 * kItems, kElements = sizeof(Unit) / sizeof(T);

struct alignas(Unit) Vector {
  T values[kElements];
};

extern "C" __global__ void __launch_bounds__(THREADS)
    jax_ext_ragged_all_to_all_transpose(const __grid_constant__ BasicTeam team,
                                        jax_ext::Shared<Unit> source, Vector* result,
                                        jax_ext::Shared<const int> vectors,
                                        const RaggedProblem problem) {
  const Slices slices(team, vectors, problem);
  const int lane = threadIdx.x % 32, warps = gridDim.x * kWarps;
  const int warp = threadIdx.x / 32 * gridDim.x + blockIdx.x;
  const int64_t units = int64_t{problem.rows_here} * problem.row_units;
  const unsigned rounds = (units + warps * kSpan - 1) / (warps * kSpan);

  team.sync_relaxed();
#pragma unroll 1
  for (unsigned turn = 0; turn < rounds; ++turn) {
    // Warps start in different places, which spreads them over the links. Each round deals its
    // spans differently, or slices at regular distances could all fall to the same warps.
    const unsigned round = (turn + uint64_t(warp) * rounds / warps) % rounds;
    const int64_t begin = (int64_t{round} * warps + (warp + round * 37ull) % warps) * kSpan;
    float sums[kItems][kElements] = {};
    for (int first = 0; first < problem.slices; first += 32) {
      const Slice slice = slices[first + lane];
      const bool overlaps = max(slice.here, begin) < min(slice.here + slice.length, begin + kSpan);
      for_lanes(overlaps, [&](int holder) {
        const auto [here, there, length, peer] = slice.of_lane(holder);
        const Unit* from = source.on(peer) + (there + begin - here + lane);
        const int low = max(here - begin, int64_t{0}) - lane;
        const int high = min(here + length - begin, int64_t{kSpan}) - lane;
        Unit terms[kItems] = {};
#pragma unroll
        for (int item = 0; item < kItems; ++item) {
          if (low <= 32 * item && 32 * item < high) {
            terms[item] = from[32 * item];
          }
        }
#pragma unroll
        for (int item = 0; item < kItems; ++item) {
          Vector term;
          memcpy(&term, &terms[item], sizeof term);
#pragma unroll
          for (int i = 0; i < kElements; ++i) sums[item][i] += float(term.values[i]);
        }
      });
    }
#pragma unroll
    for (int item = 0; item < kItems; ++item) {
      Vector sum;
#pragma unroll
      for (int i = 0; i < kElements; ++i) sum.values[i] = sums[item][i];
      if (begin + lane + 32 * item < units) result[begin + lane + 32 * item] = sum;
    }
  }
  slices.check();
  team.sync_relaxed();
}
