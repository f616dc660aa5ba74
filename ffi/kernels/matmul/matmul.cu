// The dense product. Its constants come from jax_ext/_ops/matmul/launch.py.
#include "jax_ext/gemm/dense.cuh"

using namespace jax_ext;
using namespace jax_ext::gemm;

using Storage = GemmStorage<Config, NoControl>;

struct Problem : DenseTiles {
  int summed_batches;  // Above 1 when the result is the sum of the batches' products.
  int a_batched, b_batched;

  __device__ __forceinline__ Tile operator[](int index) const { return corner(schedule[index]); }

  __device__ __forceinline__ StepRange my_steps() const {
    return SplitSteps(steps * summed_batches, SPLIT_K, cluster_rank() % SPLIT_K);
  }
};

__device__ __forceinline__ void produce(Storage& storage, const Problem& problem,
                                        const TensorMap& a, const TensorMap& b) {
  Producer<Config> producer(storage.pipeline());
  const StepRange range = problem.my_steps();
  for (int i = problem.first(); i < problem.schedule.count(); i += problem.stride()) {
    const Tile tile = problem[i];
    int batch = tile.batch + range.first / problem.steps, step = range.first % problem.steps;
#pragma unroll 1
    for (int left = range.count; left > 0; --left) {
      producer.load_step(problem.step_bytes,
                         {a, batch * problem.a_batched, tile.row, step * kPanel},
                         {b, batch * problem.b_batched, tile.column, step * kPanel});
      if (++step == problem.steps) step = 0, ++batch;
    }
  }
  producer.drain();
}

// With SPLIT_K above 1 the grid has one cluster a tile; otherwise any number of clusters will do.
extern "C" __global__ void __launch_bounds__(kThreads, 1)
    jax_ext_matmul(const __grid_constant__ TensorMap a, const __grid_constant__ TensorMap b,
                   const __grid_constant__ TensorMap out, const Problem problem) {
  Storage& storage = dynamic_shared<Storage>();
  take_roles<Config>(
      storage.barriers, [&] { tma_prefetch(a), tma_prefetch(b), tma_prefetch(out); },
      [&](int) {
        if (threadIdx.x == 128 * kConsumers) produce(storage, problem, a, b);
      },
      [&](int warp) JAX_EXT_INLINE {
        multiply_tiles(storage, problem, problem.my_steps().count, warp, LocalResult{out});
      });
}
