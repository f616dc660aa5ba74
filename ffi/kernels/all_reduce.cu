// Sums a buffer over RANKS ranks in place. Each rank sums one share of the elements from all
// buffers and writes it to all: the fewest bytes over a link, and the same bits on every rank.
// Its constants come from jax_ext/_ops/psum.py.
#include "team.cuh"

using namespace jax_ext;
using T = ELEMENT;

template <int kCount>
struct alignas(kCount * sizeof(T)) Pack {
  T values[kCount];
};

// Reduces the packs first, first + stride, ... below end.
template <int kCount>
__device__ __forceinline__ void reduce(const Shared<T>& data, size_t first, size_t end,
                                       size_t stride) {
  for (size_t i = first; i < end; i += stride) {
    Pack<kCount> parts[RANKS], total;
#pragma unroll
    for (int rank = 0; rank < RANKS; ++rank) {
      parts[rank] = reinterpret_cast<const Pack<kCount>*>(data.on(rank))[i];
    }
#pragma unroll
    for (int element = 0; element < kCount; ++element) {
      SUM sum = SUM(parts[0].values[element]);
#pragma unroll
      for (int rank = 1; rank < RANKS; ++rank) sum += SUM(parts[rank].values[element]);
      total.values[element] = T(sum);
    }
#pragma unroll
    for (int rank = 0; rank < RANKS; ++rank) {
      reinterpret_cast<Pack<kCount>*>(data.on(rank))[i] = total;
    }
  }
}

extern "C" __global__ void __launch_bounds__(THREADS)
    jax_ext_psum(const __grid_constant__ Team team, const __grid_constant__ Shared<T> data,
                 size_t count) {
  constexpr int kWide = 16 / sizeof(T);
  // Blocks' pieces alternate between the ranks, which gives each an equal share.
  const size_t thread = (size_t(blockIdx.x) * RANKS + team.rank) * THREADS + threadIdx.x;
  const size_t threads = size_t(gridDim.x) * RANKS * THREADS;

  TeamBarrier barrier(team, "jax_ext.psum");
  barrier.sync();  // Every rank's kernel has started, so its input is complete.
  reduce<kWide>(data, thread, count / kWide, threads);
  reduce<1>(data, count / kWide * kWide + thread, count, threads);
  barrier.sync();  // Once all our blocks pass this, no rank touches our buffer again.
}
