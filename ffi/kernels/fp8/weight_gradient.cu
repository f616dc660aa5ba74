// The gradient of weights, dense or for each group: a product of two arrays in blocks of 128
// tokens. jax_ext/_ops/fp8/kernels/weight_gradient.py launches it.
#include <cuda_bf16.h>

#include "jax_ext/gemm/dense.cuh"
#include "jax_ext/gemm/epilogue/store.cuh"
#include "jax_ext/gemm/scheduler/posted.cuh"
#include "mainloop.cuh"

using namespace jax_ext;
using namespace jax_ext::gemm;
using Tiling = JAX_EXT_GEMM_CONFIG;

struct Operands {
  TensorMap a, b, b_scales;
  const __nv_bfloat16* a_scales;
  int a_scales_stride, step_bytes;
};

// A stage's scales of b, in pairs. They follow the driver's shared memory.
using ColumnScales = uint32_t[Tiling::kTileN / 2];
__device__ __forceinline__ ColumnScales& column_scales(int stage) {
  return reinterpret_cast<ColumnScales*>(&dynamic_shared<char>() + Tiling::kSharedBytes)[stage];
}

class Scales {
 public:
  __device__ __forceinline__ Scales(const Operands& operands, const Work& work)
      : rows_{work.steps, operands.a_scales_stride} {
    const auto* first = operands.a_scales + int64_t{work.first_step} * operands.a_scales_stride;
#pragma unroll
    for (int i = 0; i < 2; ++i) rows_.sources[i] = first + row_for_scales(work, i);
    rows_.start();
  }

  __device__ __forceinline__ auto prepare(int part, int step, int stage, float* sums) {
    uint32_t pairs[kPairs];
    read_columns(pairs, part, stage);
    if (part == 0) {
      of_rows_[0] = rows_.at(0, step), of_rows_[1] = rows_.at(1, step);
      rows_.leave(step);
    }
    return [=, this](const float* values) {
#pragma unroll
      for (int i = 0; i < 4 * kPairs; ++i) {
        sums[i] += of_rows_[i / 2 % 2] * of_column(pairs, i) * values[i];
      }
    };
  }

 private:
  static constexpr int kPairs = kPartColumns<Tiling> / 8;

  // All eight rows of a matrix are the same 16 bytes, which gives each lane its pair of those.
  static __device__ __forceinline__ void read_columns(uint32_t* pairs, int part, int stage) {
    const uint32_t* mine = column_scales(stage) + 4 * (kPairs * part + threadIdx.x % 32 / 8);
#pragma unroll
    for (int i = 0; i < kPairs; i += 4) {
      asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                   : "=r"(pairs[i]), "=r"(pairs[i + 1]), "=r"(pairs[i + 2]), "=r"(pairs[i + 3])
                   : "r"(shared_address(mine + 4 * i))
                   : "memory");
    }
  }

  static __device__ __forceinline__ float of_column(const uint32_t* pairs, int i) {
    return __uint_as_float(i % 2 ? pairs[i / 4] & 0xffff0000 : pairs[i / 4] << 16);
  }

  StepScales<__nv_bfloat16, 2> rows_;
  float of_rows_[2];
};

struct Mainloop : BlockScaled<Tiling, Operands, Scales> {
  __device__ __forceinline__ void prepare() const {
    tma_prefetch(operands.a), tma_prefetch(operands.b), tma_prefetch(operands.b_scales);
  }

  __device__ __forceinline__ auto loader(const Work& work) const {
    return [=, &p = operands](Producer<Tiling>& producer, int step) {
      const int block = work.first_step + step, index = producer.await_stage();
      producer.fill_step(p.step_bytes + sizeof(ColumnScales), [&](auto& stage, Mbarrier& loaded) {
        producer.load_a(stage.a[0], {p.a, {block}, work.row, 0}, loaded);
        producer.load_b(stage.b[0], {p.b, {block}, work.column, 0}, loaded);
        tma_load(column_scales(index), p.b_scales, loaded, block, work.column);
      });
    };
  }
};

struct Tiles {
#if GROUPED
  static_assert(Tiling::kClusterM == 1 || Tiling::kClusterN == 1, "see Producer::skip_step");

  __device__ __forceinline__ auto scheduler() const {
    return posted<Tiling, true>(DynamicTileScheduler<WholeGroups>{{}, table, spans}, *this);
  }

  __device__ __forceinline__ Work work(RowSpan span) const {
    Work work = all.work(all.schedule[span.tile], ClusterCoord<Tiling>());
    work.batch = span.group;
    work.first_step = token_block(span.group, span.first_row);
    work.steps = CeilDiv(span.rows, kBlock);
    return work;
  }

  DenseTiles all;  // Of one group.
  GroupTable* table;
  int spans;
#else
  __device__ __forceinline__ auto scheduler() const { return dense_scheduler<Tiling>(all, shared); }

  DenseTiles all;
  SharedTiles shared;
#endif
};

// The groups' results are one matrix.
struct Store : StripStore<Tiling, OUT> {
  __device__ __forceinline__ void take(const auto& sum, const Work& work) {
    StripStore::take(sum, stacked(work));
  }
  __device__ __forceinline__ void clear(const Work& work) const {
    StripStore::clear(stacked(work));
  }
  __device__ __forceinline__ Work stacked(Work work) const {
    work.row += work.batch * rows;
    return work;
  }

  int rows;
};

extern "C" __global__ void __launch_bounds__(Tiling::kThreads, 1)
    jax_ext_fp8_outer(const __grid_constant__ Operands operands,
                      const __grid_constant__ Tiles tiles,
                      const __grid_constant__ TensorMap out_map, const Matrix<OUT> out) {
  run<Tiling>(tiles.scheduler(), Mainloop{operands}, Store{{out_map, out}, tiles.all.rows});
}
