// Rows times their group's weights, or gated between two sets of weights. Its constants come from
// jax_ext/_ops/ragged_dot/launch.py.
//
// It computes the result's transpose. The rows then lie along wgmma's N, which can vary, where its
// M is always 64. So a tile costs only what its rows need.
#include "jax_ext/gemm/as_constant.cuh"
#include "jax_ext/gemm/config.cuh"
#include "jax_ext/gemm/epilogue/transposed.cuh"
#include "jax_ext/gemm/scheduler/tile_scheduler.cuh"

using namespace jax_ext;
using namespace jax_ext::gemm;

// A is the weights and B the rows, which a cluster's blocks share.
struct Config : Tiling {
  static constexpr Major kMajorA = WEIGHTS_TRANSPOSED ? Major::kK : Major::kMN, kMajorB = Major::kK;
  static constexpr Evict kEvictA = WEIGHTS_READ_ONCE ? Evict::kFirst : Evict::kNormal;
};
using Stage = Pipeline<Config>::Stage;
static_assert(TILE_M == 2 * kPanel && CLUSTER_M <= 2 && CLUSTER_N == 1);

constexpr auto kActivation = Activation(ACTIVATION);
constexpr bool kGated = kActivation != Activation::kNone;
constexpr int kTileColumns = kGated ? kPanel : 2 * kPanel;

struct Storage {
  Stage stages[STAGES];
  TransposedStaging staging;
  Pipeline<Config>::Barriers barriers;
  SchedulerPipeline<Config> scheduler;
  Mbarrier both_staged;
};
static_assert(sizeof(Storage) == SHARED_BYTES);

struct Problem {
  Strips strips;
  int steps, columns, last_column;
  int lone_tile;  // With columns for only one of a cluster's blocks, or -1.

  // TMA is several times slower outside an array, so a tile at the edge moves inwards.
  __device__ __forceinline__ Place place(RowSpan work) const {
    return {work.first_row, work.rows,
            min((work.tile * CLUSTER_M + cluster_rank()) * kTileColumns, last_column)};
  }

  // The rows that this block multiplies. A lone tile's blocks both load all, and take half each.
  __device__ __forceinline__ RowSpan share(RowSpan work) const {
    if (CLUSTER_M == 1 || work.tile != lone_tile || work.rows <= GRANULE) return work;
    return Piece(work, GRANULE, CLUSTER_M, cluster_rank());
  }
};

// Without a gate, `up` is the same map as `weights`.
__device__ __forceinline__ void load_step(Producer<Config>& producer, const TensorMap& x,
                                          const TensorMap& weights, const TensorMap& up, int group,
                                          Place place, int k) {
  const int boxes = CeilDiv(place.rows, BOX_ROWS);
  const int bytes = sizeof(Stage::a) + boxes * BOX_ROWS * kRowBytes;
  producer.fill_step(bytes, [&](Stage& stage, Mbarrier& loaded) {
    auto load_panel = [&](void* to, const TensorMap& map, int column) {
      const int down = WEIGHTS_TRANSPOSED ? column : k, across = WEIGHTS_TRANSPOSED ? k : column;
      tma_load<Config::kEvictA>(to, map, loaded, group, down, across);
    };
    load_panel(stage.a[0], weights, place.column);
    load_panel(stage.a[1], kGated ? up : weights, place.column + (kGated ? 0 : kPanel));
#pragma unroll 1
    for (int box = cluster_rank(); box < boxes; box += CLUSTER_M) {
      load_for<CLUSTER_M, Evict::kNormal>((1 << CLUSTER_M) - 1,
                                          stage.b[0] + box * BOX_ROWS * kRowBytes, x, loaded, 0,
                                          place.row + box * BOX_ROWS, k);
    }
  });
}

template <typename Out>
__device__ __forceinline__ void consume(Storage& storage, const Problem& problem, int warp,
                                        const TensorMap& out_map, Matrix<Out> out,
                                        Matrix<Out> gates, Matrix<Out> ups) {
  Consumer<Config> consumer({storage.stages, storage.barriers}, warp / 4);
  auto output = [&] {
    if constexpr (kGated) {
      return GatedOutput<Out, TILE_N, kActivation, KEEP_FACTORS>(
          storage.staging, warp, storage.both_staged, out, gates, ups);
    } else {
      return PlainOutput<Out, TILE_N>(storage.staging, warp, out_map, out);
    }
  }();
  // A 32-bit result has no room in registers beside the next tile.
  constexpr int kEpilogueSteps = sizeof(Out) == 2 ? decltype(output)::kEpilogueSteps : 0;
  auto epilogue_step = [&](int i) JAX_EXT_INLINE { output.run_step(i); };

  for (RowSpan work; (work = storage.scheduler.next(consumer)).rows != kFinished;) {
    const Place place = problem.place(problem.share(work));
    if (work.group == kNoGroup) {
      consumer.leave_stage();
      auto clear = [&](Matrix<Out> matrix) {
        matrix.template clear<256, kTileColumns>(place.row, place.rows, place.column);
      };
      clear(out);
      if constexpr (KEEP_FACTORS) clear(gates), clear(ups);
      continue;
    }
    // Each width has its own loop and accumulator: ptxas serialises widths that share either.
    as_constant<LEAST_GRANULES, MOST_GRANULES>(
        CeilDiv(place.rows, GRANULE), [&](auto granules) JAX_EXT_INLINE {
          Accumulator<granules.value * GRANULE> sum;
          auto start = [&](auto& stage, int step) {
            consumer.start_mma(sum, stage, step > 0, place.row - work.first_row);
          };
          consumer.multiply<kEpilogueSteps, false>(sum, problem.steps, start, epilogue_step);
          if constexpr (kEpilogueSteps > 0) {
            output.take(sum, place);
          } else {
            store_transposed(sum, place, out);
          }
        });
  }
  consumer.leave_stage();
#pragma unroll 1
  for (int i = 0; i < kEpilogueSteps; ++i) epilogue_step(i);
  finish_stores();
}

// A dense product ignores `table`, and `gates` and `ups` are written only with KEEP_FACTORS.
extern "C" __global__ void __launch_bounds__(384, 1)
    ENTRY(const __grid_constant__ TensorMap x, const __grid_constant__ TensorMap weights,
          const __grid_constant__ TensorMap up, const __grid_constant__ TensorMap out_map, OUT* out,
          OUT* gates, OUT* ups, GroupTable* table, const Problem problem) {
  Storage& storage = dynamic_shared<Storage>();
  auto prepare = [&] {
    storage.scheduler.init();
    storage.both_staged.init(8);
    tma_prefetch(x), tma_prefetch(weights), tma_prefetch(kGated ? up : out_map);
  };
  auto steps_of = [&](RowSpan work) { return work.group == kNoGroup ? 0 : problem.steps; };
  auto load = [&](RowSpan work) {
    return [&, group = work.group, place = problem.place(work)](auto& producer, int step) {
      load_step(producer, x, weights, up, group, place, step * kPanel);
    };
  };
  take_roles<Config>(
      storage.barriers, prepare,
      [&](int warp) JAX_EXT_INLINE {
        storage.scheduler.run_producer(warp, {storage.stages, storage.barriers},
                                       problem.strips.tiles<GROUPED>(table), steps_of, load);
      },
      [&](int warp) JAX_EXT_INLINE {
        const int columns = problem.columns;
        consume<OUT>(storage, problem, warp, out_map, {out, columns}, {gates, columns},
                     {ups, columns});
      });
}
