// Reductions of large messages. Each rank reads one chunk from every rank's buffer and reduces it.
// With SHARES_RESULT it writes that back to all of them, in place, and otherwise to its own `y`.
#include "host_route.cuh"
#include "jax_ext/comm/exchange.cuh"
#include "jax_ext/comm/shared.cuh"

// `whole` counts the whole packets of a buffer.
extern "C" __global__ void __launch_bounds__(THREADS)
    KERNEL(const __grid_constant__ BasicTeam team, jax_ext::Shared<Packet> x, Packet* y,
           size_t whole, size_t packets) {
  Packet* buffers[RANKS];
#pragma unroll
  for (int rank = 0; rank < RANKS; ++rank) buffers[rank] = x.on(rank);
  const size_t begin = team.rank * packets, end = min(begin + packets, whole);
  const unsigned thread = blockIdx.x * THREADS + threadIdx.x, threads = gridDim.x * THREADS;

  team.sync_relaxed();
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
      const Packet result = reduce(parts[item]);
      if constexpr (SHARES_RESULT) {
#pragma unroll
        for (int rank = 0; rank < RANKS; ++rank) store_if(i < end, buffers[rank] + i, result);
      } else {
        store_if(i < end, y + (i - begin), result);
      }
    }
  }
  if (TAIL_BYTES && team.rank == RANKS - 1 && thread == 0) {
    Packet parts[RANKS];
#pragma unroll
    for (int rank = 0; rank < RANKS; ++rank) parts[rank] = load_tail(buffers[rank] + whole);
    const Packet result = reduce(parts);
#pragma unroll
    for (int rank = 0; rank < RANKS; ++rank) store_tail(buffers[rank] + whole, result);
  }
  // Once all our blocks pass this, no rank touches our buffer again.
  if constexpr (SHARES_RESULT) {
    team.sync();
  } else {
    team.sync_relaxed();
  }
}
