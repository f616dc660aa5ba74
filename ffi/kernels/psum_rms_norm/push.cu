// psum_rms_norm for a few rows: each block trades its own through the mailboxes. With
// SHARES_RESULT it receives their sums, and otherwise every rank's terms.
#define JAX_EXT_MBARRIER_GRACE_S 3

#include "jax_ext/comm/push.cuh"
#include "jax_ext/comm/reduction.cuh"
#include "rms_norm.cuh"

using Norm = RowNorm<ROWS, ROW_WARPS>;

constexpr unsigned kBlockPackets = ROWS * kPartPackets;
constexpr unsigned kPortion = SHARES_RESULT ? (kBlockPackets + RANKS - 1) / RANKS : kBlockPackets;
static_assert((1 + SHARES_RESULT) * RANKS * kPortion * sizeof(Packet) == SHARED_BYTES);

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    jax_ext_psum_rms_norm(const __grid_constant__ BasicTeam team, const Packet* x,
                          const Vector<Residual>* residual, const Vector<Weight>* weight,
                          Vector<T>* normed, Vector<Residual>* new_residual,
                          const NormProblem problem) {
  extern __shared__ Packet received[];
  __shared__ Norm::Storage storage;
  Norm norm(storage, {residual, weight, normed, new_residual}, problem);

  const int first = blockIdx.x / PARTS * ROWS, end = min(first + ROWS, problem.rows);
  const int start = first * ROW_PACKETS + Norm::part_start();
  const int count = min(end * ROW_PACKETS - start, int(kBlockPackets));
  auto load = [&](unsigned slot) {
    const int i = (SHARES_RESULT ? threadIdx.y * kPortion : 0) + slot;
    return load_if(slot < kPortion && i < count, x + start + i);
  };
  push(
      team, Routes{}, {kPortion, kPortion}, received + RANKS * kPortion, load,
      [&] { norm.begin(first, end); }, [](auto& terms) { return reduce(terms); },
      [&](int lane, unsigned slot, Packet packet) { received[lane * kPortion + slot] = packet; });
  __syncthreads();
  norm.add([&](bool wanted, int row, int column) {
    if (!wanted) return Packet{};
    const Packet* mine = received + (row * ROW_PACKETS + column - start);
    if constexpr (SHARES_RESULT) {
      return *mine;
    } else {
      Packet terms[RANKS];
#pragma unroll
      for (int rank = 0; rank < RANKS; ++rank) terms[rank] = mine[rank * kPortion];
      return reduce(terms);
    }
  });
  norm.normalise();
}
