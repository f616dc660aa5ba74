// For each group, its rows of a, transposed, times its rows of b: the gradient of the weights.
// Its constants come from jax_ext/_ops/ragged_dot/weight_gradient.py.
#include "jax_ext/gemm/as_constant.cuh"
#include "jax_ext/gemm/config.cuh"
#include "jax_ext/gemm/epilogue/store.cuh"
#include "jax_ext/gemm/scheduler/tile_scheduler.cuh"

using namespace jax_ext;
using namespace jax_ext::gemm;

struct Config : Tiling {
  static constexpr Major kMajorA = Major::kMN, kMajorB = Major::kMN;
};
using Stage = Pipeline<Config>::Stage;

constexpr int kConsumers = Pipeline<Config>::kConsumers;

using Storage = GemmStorage<Config, SchedulerPipeline<Config>>;
static_assert(sizeof(Storage) == SHARED_BYTES);

struct Problem {
  RasterSchedule schedule;  // Over the clusters' tiles of one group.
  int last_row, last_column, spans;

  __device__ __forceinline__ Tile corner(int index) const {
    return ClusterCoord<Config>().corner(schedule[index], last_row, last_column);
  }
};

// An empty group takes one step, all of whose rows are cleared.
__device__ __forceinline__ int steps_of(RowSpan work) {
  return max(1, (work.rows + kPanel - 1) >> 6);
}

// A group's last step also brings rows of the next. They are cleared in both operands, since zero
// times NaN is NaN. Each warpgroup clears all that it reads, so that neither waits for the other.
__device__ __forceinline__ void clear_rows(Stage& stage, int warpgroup, int first, int end) {
  const int offset = first * kRowBytes + threadIdx.x % 128 * sizeof(uint4);
  if (offset < end * kRowBytes) {
    *reinterpret_cast<uint4*>(stage.a[warpgroup] + offset) = {};
#pragma unroll
    for (auto& panel : stage.b) *reinterpret_cast<uint4*>(panel + offset) = {};
  }
  fence_async_proxy();
  sync_consumers<128>(1 + warpgroup);
}

__device__ __forceinline__ void consume(Storage& storage, const Problem& problem,
                                        const TensorMap& out, int warp) {
  using Output = WarpOutput<OUT, TILE_N>;
  Consumer<Config> consumer(storage.pipeline(), warp / 4);
  Output output(storage.staging[warp]);
  Accumulator<TILE_N> sum;

  RowSpan unstored{kNoGroup};  // The tile that `output` holds.
  Tile tile;
  auto store_chunk = [&](int chunk) {
    if (unstored.group == kNoGroup) return;
    if (chunk == 0) tile = problem.corner(unstored.tile);
    output.store_chunk(chunk, out, unstored.group, tile.row + warp * kWarpRows, tile.column);
  };

  auto store_all = [&]() JAX_EXT_INLINE {
#pragma unroll
    for (int chunk = 0; chunk < Output::kChunks; ++chunk) store_chunk(chunk);
  };

  // A 32-bit result has no room in registers beside the next tile.
  constexpr bool kStoreDuringNextTile = sizeof(OUT) == 2;
  for (RowSpan work; (work = storage.control.next(consumer)).rows != kFinished;) {
    auto start = [&](Stage& stage, int step) JAX_EXT_INLINE {
      const int rows = min(work.rows - step * kPanel, kPanel), slices = max(1, (rows + 15) >> 4);
      if (rows < 16 * slices) clear_rows(stage, warp / 4, rows, 16 * slices);
      as_constant<1, kSlices>(slices, [&](auto count) JAX_EXT_INLINE {
        consumer.start_mma<count.value>(sum, stage, step > 0);
      });
    };
    consumer.multiply<kStoreDuringNextTile ? Output::kChunks : 0>(sum, steps_of(work), start,
                                                                  store_chunk);
    output.take(sum);
    unstored = work;
    if constexpr (!kStoreDuringNextTile) store_all();
  }
  consumer.leave_stage();
  if constexpr (kStoreDuringNextTile) store_all();
  finish_stores();
}

extern "C" __global__ void __launch_bounds__(128 * (kConsumers + 1), 1)
    jax_ext_ragged_outer(const __grid_constant__ TensorMap a, const __grid_constant__ TensorMap b,
                         const __grid_constant__ TensorMap out, GroupTable* table,
                         const Problem problem) {
  Storage& storage = dynamic_shared<Storage>();
  auto prepare = [&] {
    storage.control.init();
    tma_prefetch(a), tma_prefetch(b), tma_prefetch(out);
  };
  auto load = [&](RowSpan work) {
    return [&, first = work.first_row, tile = problem.corner(work.tile)](auto& producer, int step) {
      const int row = first + step * kPanel;
      producer.load_step(sizeof(Stage), {a, 0, tile.row, row}, {b, 0, tile.column, row});
    };
  };
  take_roles<Config>(
      storage.barriers, prepare,
      [&](int warp) JAX_EXT_INLINE {
        storage.control.run_producer(
            warp, storage.pipeline(), DynamicTileScheduler<WholeGroups>{{}, table, problem.spans},
            [](RowSpan work) { return steps_of(work); }, load);
      },
      [&](int warp) JAX_EXT_INLINE { consume(storage, problem, out, warp); });
}
