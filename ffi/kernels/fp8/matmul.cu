// The product of block-scaled e4m3 operands, dense or grouped. Its constants come from
// jax_ext/_ops/fp8/launch.py.
//
// The tensor cores multiply one block of 128 along K at a time, and the warpgroup scales that and
// adds it in float32. Meanwhile the other warpgroup has the tensor cores. The rows lie along
// wgmma's M, where a thread holds only two of them and so needs only two of their scales.
#include "jax_ext/gemm/config.cuh"
#include "jax_ext/gemm/epilogue/store.cuh"
#include "jax_ext/gemm/scheduler/tile_scheduler.cuh"

using namespace jax_ext;
using namespace jax_ext::gemm;

struct Config : Tiling {
  static constexpr Major kMajorA = Major::kK, kMajorB = Major::kK;
  static constexpr Evict kEvictB = WEIGHTS_READ_ONCE ? Evict::kFirst : Evict::kNormal;
};
using Stage = Pipeline<Config>::Stage;
static_assert(CLUSTER_M == 1 || CLUSTER_N == 1, "see Producer::skip_step");

constexpr int kConsumers = Pipeline<Config>::kConsumers;
constexpr int kBlock = 128;  // The elements along K, and the weights along N, that share a scale.
constexpr int kPartColumns = TILE_N < kBlock ? TILE_N : kBlock, kParts = TILE_N / kPartColumns;

using Storage = GemmStorage<Config, SchedulerPipeline<Config>>;
static_assert(sizeof(Storage) == SHARED_BYTES);

struct Problem {
  Strips strips;
  int steps, columns, scale_rows, step_bytes;
};

// This block's part of a cluster's tile. Its `rows` may be none, or more than it holds.
struct Share {
  __device__ __forceinline__ explicit Share(RowSpan work) {
    const ClusterCoord<Config> coord;
    row = work.first_row + coord.row * TILE_M;
    rows = work.rows - coord.row * TILE_M;
    column = (work.tile * CLUSTER_N + coord.column) * TILE_N;
  }

  int row, rows, column;
};

// The scales of a thread's two rows, and then of each part's columns. The four lanes that share
// those rows each read one of four steps, and do so four steps ahead.
class Scales {
 public:
  // Rows and columns past the edge take the last one's scales; their results are not stored.
  __device__ __forceinline__ Scales(const float* of_x, const float* of_weights,
                                    const Problem& problem, int group, Share share)
      : steps_(problem.steps) {
    const int mine = threadIdx.x / 32 * kWarpRows + threadIdx.x % 32 / 4;
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      sources_[i] = of_x + int64_t{share.row + min(mine + 8 * i, share.rows - 1)} * steps_;
    }
#pragma unroll
    for (int i = 0; i < kParts; ++i) {
      const int block = min(share.column / kBlock + i, problem.scale_rows - 1);
      sources_[2 + i] = of_weights + (int64_t{group} * problem.scale_rows + block) * steps_;
    }
    read_from(0);
  }

  // Call it for each step in turn.
  __device__ __forceinline__ void move_to(int step) {
    if (step % 4) return;
#pragma unroll
    for (int i = 0; i < kCount; ++i) now_[i] = next_[i];
    read_from(step + 4);
  }

  __device__ __forceinline__ float of_row(int i, int step) const { return at(i, step); }
  __device__ __forceinline__ float of_part(int i, int step) const { return at(2 + i, step); }

 private:
  static constexpr int kCount = 2 + kParts;

  __device__ __forceinline__ void read_from(int step) {
    const int mine = min(step + int(threadIdx.x % 4), steps_ - 1);
#pragma unroll
    for (int i = 0; i < kCount; ++i) next_[i] = __ldg(sources_[i] + mine);
  }

  __device__ __forceinline__ float at(int i, int step) const {
    return __shfl_sync(~0u, now_[i], step, 4);
  }

  const float* sources_[kCount];
  float now_[kCount], next_[kCount];
  int steps_;
};

__device__ __forceinline__ void multiply(Accumulator<TILE_N>& sum, Consumer<Config>& consumer,
                                         const Stage* stages, Scales scales, int steps) {
  Accumulator<kPartColumns> part;
#pragma unroll
  for (float& value : sum.values) value = 0;
#pragma unroll 1
  for (int step = 0; step < steps; ++step) {
    scales.move_to(step);
    const float of_rows[2] = {scales.of_row(0, step), scales.of_row(1, step)};
    const Stage& stage = stages[consumer.await_stage()];
#pragma unroll
    for (int p = 0; p < kParts; ++p) {
      consumer.start_mma(part, stage, false, p * kPartColumns);
      const float of_part = scales.of_part(p, step);
      const float both[2] = {of_rows[0] * of_part, of_rows[1] * of_part};
      wgmma_wait<0>(part);
      if (p == kParts - 1) consumer.leave_stage();
#pragma unroll
      for (int i = 0; i < part.kCount; ++i) {
        sum.values[p * part.kCount + i] += both[i / 2 % 2] * part.values[i];
      }
    }
  }
}

__device__ __forceinline__ void consume(Storage& storage, const Problem& problem, int warp,
                                        const float* x_scales, const float* weight_scales,
                                        const TensorMap& out_map, Matrix<OUT> out) {
  Consumer<Config> consumer(storage.pipeline(), warp / 4);
  WarpOutput<OUT, TILE_N> output(storage.staging[warp]);
  for (RowSpan work; (work = storage.control.next(consumer)).rows != kFinished;) {
    const Share share(work);
    if (work.group == kNoGroup) {
      consumer.leave_stage();
      out.clear<128 * kConsumers, TILE_N>(share.row, min(share.rows, TILE_M), share.column);
    } else if (share.rows <= warp / 4 * kPanel) {
      for (int step = 0; step < problem.steps; ++step) {
        consumer.await_stage();
        // No lane may still wait for the stage when it is given back.
        __syncwarp();
        consumer.leave_stage();
      }
    } else {
      Accumulator<TILE_N> sum;
      const Scales scales(x_scales, weight_scales, problem, work.group, share);
      multiply(sum, consumer, storage.stages, scales, problem.steps);
      output.take(sum);
      const int first = warp * kWarpRows;
      output.store_rows(out_map, out, share.row + first, share.rows - first, share.column);
    }
  }
  consumer.leave_stage();
  finish_stores();
}

// A dense product ignores `table`.
extern "C" __global__ void __launch_bounds__(128 * (kConsumers + 1), 1)
    jax_ext_fp8_matmul(const __grid_constant__ TensorMap x,
                       const __grid_constant__ TensorMap weights,
                       const __grid_constant__ TensorMap out_map, const float* x_scales,
                       const float* weight_scales, OUT* out, GroupTable* table,
                       const Problem problem) {
  Storage& storage = dynamic_shared<Storage>();
  auto prepare = [&] {
    storage.control.init();
    tma_prefetch(x), tma_prefetch(weights), tma_prefetch(out_map);
  };
  auto steps_of = [&](RowSpan work) { return work.group == kNoGroup ? 0 : problem.steps; };
  auto load = [&](RowSpan work) {
    return [&, group = work.group, share = Share(work)](auto& producer, int step) {
      producer.load_step(problem.step_bytes, {x, 0, share.row, step * kBlock},
                         {weights, group, share.column, step * kBlock});
    };
  };
  take_roles<Config>(
      storage.barriers, prepare,
      [&](int warp) JAX_EXT_INLINE {
        storage.control.run_producer(warp, storage.pipeline(), problem.strips.tiles<GROUPED>(table),
                                     steps_of, load);
      },
      [&](int warp) JAX_EXT_INLINE {
        consume(storage, problem, warp, x_scales, weight_scales, out_map, {out, problem.columns});
      });
}
