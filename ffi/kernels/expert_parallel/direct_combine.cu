// Each rank reads its tokens' rows where they lie, and adds them up.
#include "jax_ext/comm/shared.cuh"
#include "sum.cuh"

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    jax_ext_combine(const __grid_constant__ BasicTeam team, jax_ext::Shared<const Packet> y,
                    const int* places, unsigned tokens, unsigned rows, Packet* sums) {
  team.sync_relaxed();
  auto place = [&](unsigned token, int rank) {
    return __ldg(places + size_t{token} * RANKS + rank);
  };
  Share::of_grid(tokens * kPackets).for_each<Summed>([&](Summed run) {
    sum_rows(sums, run, place, rows, [&](int rank) { return y.on(rank); });
  });
  team.sync_relaxed();
}
