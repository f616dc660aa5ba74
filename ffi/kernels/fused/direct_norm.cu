// psum_rms_norm for many rows. Each block has the same rows on every rank. With SHARES_RESULT the
// ranks first add a share of those each, in place, and the norm then reads the sums where they lie.
// Otherwise it reads every rank's terms.
#include "../collectives/packets.cuh"
#include "../collectives/reduction.cuh"
#include "jax_ext/detail/shared.cuh"
#include "jax_ext/detail/team.cuh"
#include "rms_norm.cuh"

using jax_ext::detail::BasicTeam;
using Terms = jax_ext::Shared<Packet>;

// The ranks take turns to add 32 packets of the array.
constexpr int kTurn = 32;

__device__ __forceinline__ void add_share(Terms x, int rank, size_t begin, size_t end) {
  constexpr int kRound = RANKS * kTurn, kStride = THREADS * RANKS;
  const size_t start = (begin / kRound + threadIdx.x / kTurn) * kRound + rank * kTurn;
  for (size_t first = start + threadIdx.x % kTurn; first < end; first += ITEMS * kStride) {
    auto inside = [&](int item) { return first + item * kStride - begin < end - begin; };
    Packet parts[ITEMS][RANKS];
#pragma unroll
    for (int item = 0; item < ITEMS; ++item) {
#pragma unroll
      for (int peer = 0; peer < RANKS; ++peer) {
        parts[item][peer] = load_if(inside(item), x.on(peer) + first + item * kStride);
      }
    }
#pragma unroll
    for (int item = 0; item < ITEMS; ++item) {
      store_if(inside(item), x.on(rank) + first + item * kStride, reduce(parts[item]));
    }
  }
}

__device__ __forceinline__ Packet load_sum(Terms x, bool wanted, size_t i) {
  if constexpr (SHARES_RESULT) {
    return load_if(wanted, x.on(unsigned(i / kTurn) % RANKS) + i);
  } else {
    Packet parts[RANKS];
#pragma unroll
    for (int peer = 0; peer < RANKS; ++peer) parts[peer] = load_if(wanted, x.on(peer) + i);
    return reduce(parts);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS)
    jax_ext_psum_rms_norm(const __grid_constant__ BasicTeam team, Terms x,
                          const Vector<Residual>* residual, const Vector<Weight>* weight,
                          Vector<T>* normed, Vector<Residual>* new_residual,
                          const NormProblem problem) {
  __shared__ RowNorm::Storage storage;
  RowNorm norm(storage, {residual, weight, normed, new_residual}, problem);
  const int block_rows = (problem.rows + gridDim.x - 1) / gridDim.x;
  const int first = blockIdx.x * block_rows, end = min(first + block_rows, problem.rows);

  if constexpr (SHARES_RESULT) {
    team.sync_relaxed();
    add_share(x, team.rank, size_t(first) * ROW_PACKETS, size_t(end) * ROW_PACKETS);
    team.sync();
    norm.begin(first, end);
  } else {
    norm.begin(first, end);
    team.sync_relaxed();
  }
#pragma unroll 1
  for (int row = first;; norm.begin(row, end)) {
    norm.finish([&](bool wanted, size_t i, int) { return load_sum(x, wanted, i); });
    if ((row += ROWS) >= end) break;
  }
  // Once all our blocks pass this, no rank touches our buffer again.
  team.sync_relaxed();
}
