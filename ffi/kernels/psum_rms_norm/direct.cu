// psum_rms_norm for many rows. Each block has the same rows on every rank, and reads their terms
// where they lie. With SHARES_RESULT the ranks take turns by row: one adds a row, in place, and the
// others read its sum.
#include "jax_ext/comm/packets.cuh"
#include "jax_ext/comm/reduction.cuh"
#include "jax_ext/comm/shared.cuh"
#include "jax_ext/comm/team.cuh"
#include "rms_norm.cuh"

using jax_ext::detail::BasicTeam;
using jax_ext::detail::SplitBarrier;
using AddedHere = RowNorm<ROWS, ROW_WARPS>;
using AddedElsewhere = RowNorm<OTHER_ROWS, OTHER_ROW_WARPS>;

// Does a norm's batches, or an empty one. The block has finished loading and keeping when it calls
// `arrive()`, and waits for the `barrier` before it starts to load.
template <typename Norm, typename RowOf, typename Load, typename Keep, typename Arrive>
__device__ __forceinline__ void do_rows(Norm norm, int first, int end, const SplitBarrier& barrier,
                                        RowOf row_of, Load load, Keep keep, Arrive arrive) {
  norm.begin(first, end, row_of);
  barrier.wait();
  __syncthreads();
#pragma unroll 1
  for (int next = first + Norm::kBatchRows;; next += Norm::kBatchRows) {
    norm.add(load, keep);
    if (next >= end) arrive();
    norm.normalise();
    if (next >= end) return;
    norm.begin(next, end, row_of);
  }
}

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    jax_ext_psum_rms_norm(const __grid_constant__ BasicTeam team, jax_ext::Shared<Packet> x,
                          const Vector<Residual>* residual, const Vector<Weight>* weight,
                          Vector<T>* normed, Vector<Residual>* new_residual,
                          const NormProblem problem) {
  __shared__ AddedHere::Storage here;
  const NormArrays arrays{residual, weight, normed, new_residual};
  const int block_rows = (problem.rows + gridDim.x - 1) / gridDim.x;
  const int first = blockIdx.x * block_rows, end = min(first + block_rows, problem.rows);
  constexpr int kAdders = SHARES_RESULT ? RANKS : 1;
  const int turn = SHARES_RESULT ? team.rank : 0;
  auto mine_before = [&](int row) { return (row + kAdders - 1 - turn) / kAdders; };

  asm volatile("griddepcontrol.wait;" ::: "memory");  // See push.cuh.
  SplitBarrier barrier(team);
  barrier.arrive<false>();
  do_rows(
      AddedHere(here, arrays, problem), mine_before(first), mine_before(end), barrier,
      [&](int nth) { return nth * kAdders + turn; },
      [&](bool wanted, int row, int column) {
        Packet terms[RANKS];
#pragma unroll
        for (int rank = 0; rank < RANKS; ++rank) {
          terms[rank] = load_if(wanted, x.on(rank) + packet_index(row, column));
        }
        return reduce(terms);
      },
      [&](size_t i, Packet sum) { store_if(SHARES_RESULT, x.on(team.rank) + i, sum); },
      [&] { barrier.arrive<SHARES_RESULT>(); });
  if constexpr (SHARES_RESULT) {
    __shared__ AddedElsewhere::Storage elsewhere;
    do_rows(
        AddedElsewhere(elsewhere, arrays, problem), first - mine_before(first),
        end - mine_before(end), barrier,
        [&](int nth) { return nth + (nth + RANKS - 1 - turn) / (RANKS - 1); },
        [&](bool wanted, int row, int column) {
          return load_if(wanted, x.on(row % RANKS) + packet_index(row, column));
        },
        Ignore{}, [&] { barrier.arrive<false>(); });
  }
  // Once all our blocks pass this, no rank touches our buffer again.
  barrier.wait();
}
