// psum_rms_norm for a few rows: each block all-reduces its own through the mailboxes.
#include "../collectives/push.cuh"
#include "rms_norm.cuh"

constexpr unsigned kBlockPackets = ROWS * kPartPackets;
constexpr unsigned kPortion = SHARES_RESULT ? (kBlockPackets + RANKS - 1) / RANKS : kBlockPackets;

struct Storage {
  Packet arrived[RANKS * kPortion];
  Packet sums[SHARES_RESULT ? RANKS * kPortion : kPortion];
};
static_assert(sizeof(Storage) == SHARED_BYTES);

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    jax_ext_psum_rms_norm(const __grid_constant__ BasicTeam team, const Packet* x,
                          const Vector<Residual>* residual, const Vector<Weight>* weight,
                          Vector<T>* normed, Vector<Residual>* new_residual,
                          const NormProblem problem) {
  Storage& storage = jax_ext::dynamic_shared<Storage>();
  __shared__ RowNorm::Storage norm_storage;
  RowNorm norm(norm_storage, {residual, weight, normed, new_residual}, problem);

  const int first = blockIdx.x / PARTS * ROWS, end = min(first + ROWS, problem.rows);
  const Packet* mine = x + first * ROW_PACKETS + norm.part_start();
  const int count = min((end - first) * ROW_PACKETS - norm.part_start(), int(kBlockPackets));
  auto load = [&](unsigned slot) {
    const int i = (SHARES_RESULT ? threadIdx.y * kPortion : 0) + slot;
    return load_if(slot < kPortion && i < count, mine + i);
  };
  push(
      team, Routes{}, {kPortion, kPortion}, storage.arrived, load, [&] { norm.begin(first, end); },
      [&](int lane, unsigned slot, Packet sum) { storage.sums[lane * kPortion + slot] = sum; });
  __syncthreads();
  norm.finish([&](bool wanted, size_t, int i) { return wanted ? storage.sums[i] : Packet{}; });
}
