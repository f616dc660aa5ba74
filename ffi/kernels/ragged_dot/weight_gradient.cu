// For each group, its rows of a, transposed, times its rows of b: the gradient of the weights.
// jax_ext/_ops/ragged_dot/weight_gradient.py launches it. Each of b's PARTS has its own result.
#include "jax_ext/gemm/as_constant.cuh"
#include "jax_ext/gemm/epilogue/store.cuh"
#include "jax_ext/gemm/epilogue/transposed.cuh"
#include "jax_ext/gemm/scheduler/dense.cuh"
#include "jax_ext/gemm/scheduler/posted.cuh"

using namespace jax_ext;
using namespace jax_ext::gemm;
using Tiling = JAX_EXT_GEMM_CONFIG;
using Stage = Pipeline<Tiling>::Stage;

struct GroupWork : Work {
  int first_contracted, contracted;  // The group's rows.
  int part;
};

struct Product {
  __device__ __forceinline__ GroupWork work(RowSpan span) const {
    Work work = tiles.work(tiles.schedule[span.tile], ClusterCoord<Tiling>());
    const int part = PARTS > 1 ? work.batch : 0;
    work.batch = span.group;
    // An empty group takes one step, all of whose rows are cleared.
    work.steps = max(1, (span.rows + kPanel - 1) >> 6);
    return {work, span.first_row, span.rows, part};
  }

#if GEMM_GATHERS
  GatheredRows a;
#else
  TensorMap a;
#endif
  TensorMap b;
  GroupTable* table;
  DenseTiles tiles;  // Of one group.
  int spans;
};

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

struct RaggedContraction {
  __device__ __forceinline__ auto loader(const GroupWork& work) const {
    return [=, *this](Producer<Tiling>& producer, int step) {
      const int k = work.first_contracted + step * kPanel;
      load(producer, work.row, {product.b, {work.part}, work.column, k});
    };
  }

#if GEMM_GATHERS
  __device__ __forceinline__ void prepare() const { tma_prefetch(product.b); }
  __device__ __forceinline__ void load(Producer<Tiling>& producer, int, Operand<1> b) const {
    producer.load_step(b);
  }
  __device__ __forceinline__ void gather(Gatherer<Tiling>& gatherer, const GroupWork& work) const {
    gatherer.load_contracted(product.a, work.first_contracted, work.contracted, work.row,
                             work.steps);
  }
#else
  __device__ __forceinline__ void prepare() const {
    tma_prefetch(product.a), tma_prefetch(product.b);
  }
  __device__ __forceinline__ void load(Producer<Tiling>& producer, int row, Operand<1> b) const {
    producer.load_step(sizeof(Stage), {product.a, {}, row, b.k}, b);
  }
#endif

  __device__ __forceinline__ void multiply(Consumer<Tiling>& consumer, const GroupWork& work,
                                           auto interleaved, auto use) const {
    Accumulator<Tiling::kTileN> sum;
    auto start = [&](int stage, int step) JAX_EXT_INLINE {
      const int rows = min(work.contracted - step * kPanel, kPanel);
      const int slices = max(1, (rows + 15) >> 4);
      if (rows < 16 * slices)
        clear_rows(consumer.stage(stage), consumer.warpgroup(), rows, 16 * slices);
      as_constant<1, kSlices>(slices, [&](auto count) JAX_EXT_INLINE {
        consumer.start_mma<count.value>(sum, stage, step > 0);
      });
    };
    consumer.multiply(sum, work.steps, start, interleaved);
    use(sum);
  }

  const Product& product;
};

// Transposed, a result is one matrix, in which each group has `rows`.
struct Results {
  TensorMap maps[PARTS];
  Matrix<OUT> matrices[PARTS];
  int rows;
};

#if TRANSPOSES
struct Store : TransposedStore<Tiling, OUT> {
  __device__ __forceinline__ explicit Store(const Results& results)
      : TransposedStore(results.maps[0], results.matrices[0]), results(results) {}

  __device__ __forceinline__ void start(const GroupWork& work) {
    map_ = &results.maps[work.part], out_.data = results.matrices[work.part].data;
    TransposedStore::start(
        {0, work.batch * results.rows + work.column, work.row, min(work.columns, Tiling::kTileN)});
  }
  __device__ __forceinline__ void take(const auto& sum, const Work&) {
    TransposedStore::take(sum, work_);
  }

  const Results& results;
};
#else
struct Store : TileStore<Tiling, OUT> {
  __device__ __forceinline__ explicit Store(const Results& results) : results(results) {}

  __device__ __forceinline__ void prepare() const { tma_prefetch(results.maps[0]); }
  __device__ __forceinline__ void start(const GroupWork& work) {
    start_at(results.maps[work.part], {work.batch}, work);
  }

  const Results& results;
};
#endif

extern "C" __global__ void __launch_bounds__(Tiling::kThreads, 1)
    jax_ext_ragged_outer(const __grid_constant__ Product product,
                         const __grid_constant__ Results results) {
  const DynamicTileScheduler<WholeGroups> tiles{{}, product.table, product.spans};
  run<Tiling>(posted<Tiling, false>(tiles, product), RaggedContraction{product}, Store(results));
}
