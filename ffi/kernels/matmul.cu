// The dense product. Its constants come from jax_ext/_ops/products/matmul_kernel.py.
#include "gemm/config.cuh"
#include "gemm/epilogue.cuh"
#include "gemm/mainloop.cuh"
#include "gemm/split_k.cuh"

using namespace jax_ext;
using namespace jax_ext::gemm;

struct Config : Tiling {
  static constexpr Major kMajorA = A_TRANSPOSED ? Major::kMN : Major::kK;
  static constexpr Major kMajorB = B_TRANSPOSED ? Major::kK : Major::kMN;
  static constexpr Evict kEvictA = A_READ_ONCE ? Evict::kFirst : Evict::kNormal;
  static constexpr Evict kEvictB = B_READ_ONCE ? Evict::kFirst : Evict::kNormal;
};

constexpr int kConsumers = Ring<Config>::kConsumers;
constexpr int kClusterBlocks = CLUSTER_M * CLUSTER_N * SPLIT_K;
static_assert(SPLIT_K == 1 || CLUSTER_M * CLUSTER_N == 1);

struct Storage {
  Ring<Config>::Stage stages[STAGES];
  WarpStaging staging[4 * kConsumers];
  Ring<Config>::Barriers barriers;
};
static_assert(sizeof(Storage) == SHARED_BYTES);
static_assert(SPLIT_K == 1 || sizeof(Storage::stages) >= TILE_M * TILE_N * sizeof(float));

struct Problem {
  BandedSchedule schedule;  // Over the clusters' tiles.
  int steps;                // Panels along K.
  int summed_batches;       // Above 1 when the result is the sum of the batches' products.
  int a_batched, b_batched;
  int last_row, last_column;  // Of a tile's corner.
  int step_bytes;

  __device__ __forceinline__ int first_tile() const { return blockIdx.x / kClusterBlocks; }
  __device__ __forceinline__ int tile_stride() const { return gridDim.x / kClusterBlocks; }

  __device__ __forceinline__ Tile corner(int index) const {
    return Seat<Config>().corner(schedule[index], last_row, last_column);
  }

  __device__ __forceinline__ StepRange my_steps() const {
    return SplitSteps(steps * summed_batches, SPLIT_K, cluster_rank() % SPLIT_K);
  }
};

__device__ __forceinline__ void produce(Storage& storage, const Problem& problem,
                                        const TensorMap& a, const TensorMap& b) {
  Producer<Config> producer({storage.stages, storage.barriers});
  const StepRange range = problem.my_steps();
  for (int i = problem.first_tile(); i < problem.schedule.count(); i += problem.tile_stride()) {
    const Tile tile = problem.corner(i);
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

__device__ __forceinline__ void consume(Storage& storage, const Problem& problem,
                                        const TensorMap& out, int warp) {
  using Output = WarpOutput<OUT, TILE_N>;
  Consumer<Config> consumer({storage.stages, storage.barriers}, warp / 4);
  Output output(storage.staging[warp]);
  Accumulator<TILE_N> sum;
  const int steps = problem.my_steps().count;

  int unstored = -1;  // The tile that `output` holds.
  Tile tile;
  auto store_chunk = [&](int chunk) {
    if (unstored < 0) return;
    if (chunk == 0) tile = problem.corner(unstored);
    output.store_chunk(chunk, out, tile.batch, tile.row + warp * kWarpRows, tile.column);
  };
  auto store_all = [&] {
#pragma unroll
    for (int chunk = 0; chunk < Output::kChunks; ++chunk) store_chunk(chunk);
    unstored = -1;
  };

  auto start = [&](auto& stage, int step) { consumer.start_product(sum, stage, step > 0); };

  // A 32-bit result has no room in registers beside the next tile, and a split has no next tile.
  constexpr bool kStoreDuringNextTile = sizeof(OUT) == 2 && SPLIT_K == 1;
  for (int i = problem.first_tile(); i < problem.schedule.count(); i += problem.tile_stride()) {
    consumer.multiply<kStoreDuringNextTile ? Output::kChunks : 0>(sum, steps, start, store_chunk);
    if constexpr (SPLIT_K > 1) {
      if (!sum_across_cluster<SPLIT_K, 128 * kConsumers>(sum, storage.stages)) break;
    }
    output.take(sum);
    unstored = i;
    if constexpr (!kStoreDuringNextTile) store_all();
    if constexpr (SPLIT_K > 1) break;
  }
  if constexpr (kStoreDuringNextTile) store_all();
  if constexpr (SPLIT_K > 1) cluster_sync_relaxed();
  finish_stores();
}

// With SPLIT_K above 1 the grid has one cluster a tile; otherwise any number of clusters will do.
extern "C" __global__ void __launch_bounds__(128 * (kConsumers + 1), 1)
    jax_ext_matmul(const __grid_constant__ TensorMap a, const __grid_constant__ TensorMap b,
                   const __grid_constant__ TensorMap out, const Problem problem) {
  Storage& storage = dynamic_shared<Storage>();
  take_roles<Config>(
      storage.barriers, [&] { tma_prefetch(a), tma_prefetch(b), tma_prefetch(out); },
      [&](int) {
        if (threadIdx.x == 128 * kConsumers) produce(storage, problem, a, b);
      },
      [&](int warp) JAX_EXT_INLINE { consume(storage, problem, out, warp); });
}
