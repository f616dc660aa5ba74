// Rows times their group's weights, or two sets of weights. jax_ext/_gemm/transposed.py is the
// host's side.
//
// It computes the result's transpose. The rows then lie along wgmma's N, which can vary, where its
// M is always 64. So a tile costs only what its rows need. A is the weights, and B the rows, which
// a cluster's blocks share.
#pragma once

#include "jax_ext/gemm/as_constant.cuh"
#include "jax_ext/gemm/scheduler/posted.cuh"

namespace jax_ext::gemm {

// A tile has from kLeastGranules to kMostGranules of kGranule rows, and a copy has kBoxRows.
template <typename Base, bool kGrouped_, bool kPaired_, bool kSums_, int kGranule_,
          int kLeastGranules_, int kMostGranules_, int kBoxRows_>
struct TransposedConfig : Base {
  static constexpr bool kGrouped = kGrouped_;
  // The two warpgroups then have the same columns of two products, and else different ones of one.
  static constexpr bool kPaired = kPaired_;
  // The result is the sum of two products, each of half the steps. Their rows are a stack of two.
  static constexpr bool kSums = kSums_;
  static constexpr int kTileColumns = kPaired ? kPanel : 2 * kPanel;
  static constexpr int kGranule = kGranule_, kBoxRows = kBoxRows_;
  static constexpr int kLeastGranules = kLeastGranules_, kMostGranules = kMostGranules_;
  static_assert(Base::kTileM == 2 * kPanel && Base::kClusterM <= 2 && Base::kClusterN == 1);
};

#define JAX_EXT_TRANSPOSED_GEMM_CONFIG                                                         \
  ::jax_ext::gemm::TransposedConfig<JAX_EXT_GEMM_CONFIG, GEMM_GROUPED, GEMM_PAIRED, GEMM_SUMS, \
                                    GEMM_GRANULE, GEMM_LEAST_GRANULES, GEMM_MOST_GRANULES,     \
                                    GEMM_BOX_ROWS>

struct StripWork : Work {
  int loaded_row, loaded_rows;  // The cluster's, among which this block's lie.
};

// Take it as a `const __grid_constant__` parameter.
template <typename Config>
struct Transposed {
  __device__ __forceinline__ StripWork work(RowSpan span) const {
    constexpr int kBlocks = Config::kClusterM;
    // TMA is several times slower outside an array, so a tile at the edge moves inwards.
    const int column =
        min((span.tile * kBlocks + cluster_rank()) * Config::kTileColumns, last_column);
    // A lone tile's blocks both load all its rows, and take half each.
    const bool is_halved = kBlocks > 1 && span.tile == lone_tile && span.rows > Config::kGranule;
    const RowSpan mine = is_halved ? PartOf(span, Config::kGranule, kBlocks, cluster_rank()) : span;
    return {{span.group, mine.first_row, column, mine.rows, columns - column,
             span.group == kNoGroup ? 0 : steps},
            span.first_row,
            span.rows};
  }

  TensorMap x, weights, second_weights;  // Only two products read the last.
  GroupTable* table;                     // A dense product ignores it.
  Strips strips;
  int steps, columns, last_column;
  int lone_tile;  // With columns for only one of a cluster's blocks, or -1.
};

template <typename Config>
struct TransposedMainloop {
  using Stage = typename Pipeline<Config>::Stage;

  __device__ __forceinline__ void prepare() const {
    tma_prefetch(product.x), tma_prefetch(product.weights);
    if constexpr (Config::kPaired || Config::kSums) tma_prefetch(product.second_weights);
  }

  __device__ __forceinline__ auto loader(const StripWork& work) const {
    return [=, *this](Producer<Config>& producer, int step) {
      const int boxes = CeilDiv(work.loaded_rows, Config::kBoxRows);
      const int bytes = sizeof(Stage::a) + boxes * Config::kBoxRows * kRowBytes;
      producer.fill_step(bytes, [&](Stage& stage, Mbarrier& loaded) {
        fill(stage, loaded, work, boxes, step * kPanel);
      });
    };
  }

  // Each width has its own loop and accumulator: ptxas serialises widths that share either.
  __device__ __forceinline__ void multiply(Consumer<Config>& consumer, const StripWork& work,
                                           auto interleaved, auto use) const {
    as_constant<Config::kLeastGranules, Config::kMostGranules>(
        CeilDiv(work.rows, Config::kGranule), [&](auto granules) JAX_EXT_INLINE {
          Accumulator<granules.value * Config::kGranule> sum;
          auto start = [&](int stage, int step) JAX_EXT_INLINE {
            consumer.start_mma(sum, stage, step > 0, work.row - work.loaded_row);
          };
          consumer.multiply(sum, product.steps, start, interleaved);
          use(sum);
        });
  }

  __device__ __forceinline__ void fill(Stage& stage, Mbarrier& loaded, const StripWork& work,
                                       int boxes, int k) const {
    const int half = product.steps * (kPanel / 2), term = Config::kSums && k >= half;
    const TensorMap& weights = term ? product.second_weights : product.weights;
    k -= term * half;
    auto load_panel = [&](void* to, const TensorMap& map, int column) {
      constexpr bool kKMajor = Config::kMajorA == Major::kK;
      tma_load<Config::kEvictA>(to, map, loaded, work.batch, kKMajor ? column : k,
                                kKMajor ? k : column);
    };
    load_panel(stage.a[0], weights, work.column);
    if constexpr (Config::kPaired) {
      load_panel(stage.a[1], product.second_weights, work.column);
    } else {
      load_panel(stage.a[1], weights, work.column + kPanel);
    }
    constexpr int kBlocks = Config::kClusterM, kBoxRows = Config::kBoxRows;
#pragma unroll 1
    for (int box = cluster_rank(); box < boxes; box += kBlocks) {
      load_for<kBlocks, Evict::kNormal>((1 << kBlocks) - 1, stage.b[0] + box * kBoxRows * kRowBytes,
                                        product.x, loaded, term, work.loaded_row + box * kBoxRows,
                                        k);
    }
  }

  const Transposed<Config>& product;
};

template <typename Config, typename Epilogue>
__device__ __forceinline__ void run(const Transposed<Config>& product, Epilogue epilogue) {
  const auto tiles = product.strips.template tiles<Config::kGrouped>(product.table);
  run<Config>(posted<Config, Config::kGrouped>(tiles, product), TransposedMainloop<Config>{product},
              epilogue);
}

}  // namespace jax_ext::gemm
