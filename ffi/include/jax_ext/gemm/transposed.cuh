// Rows times their group's weights, or two sets of weights. jax_ext/_gemm/transposed.py is the
// host's side.
//
// It computes the result's transpose. The rows then lie along wgmma's N, which can vary, where its
// M is always 64. So a tile costs only what its rows need. A is the weights, and B the rows. A
// cluster's blocks share the rows, or if those are gathered the weights.
#pragma once

#include "jax_ext/gemm/as_constant.cuh"
#include "jax_ext/gemm/scheduler/posted.cuh"

namespace jax_ext::gemm {

// `Weights` in jax_ext/_gemm/transposed.py explains them.
enum class Weights { kOne, kPair, kInterleaved, kSummed };

// A tile has from kLeastGranules to kMostGranules of kGranule rows, and a copy has kBoxRows.
template <typename Base, bool kGrouped_, int kWeights_, int kGranule_, int kLeastGranules_,
          int kMostGranules_, int kBoxRows_>
struct TransposedConfig : Base {
  static constexpr bool kGrouped = kGrouped_;
  static constexpr Weights kWeights = Weights(kWeights_);
  static constexpr bool kInterleaves = kWeights == Weights::kInterleaved;
  // Of each product. With a pair, the two warpgroups have the same ones.
  static constexpr int kTileColumns = kWeights == Weights::kPair || kInterleaves ? kPanel : 2 * kPanel;
  static constexpr int kGranule = kGranule_, kBoxRows = kBoxRows_;
  static constexpr int kLeastGranules = kLeastGranules_, kMostGranules = kMostGranules_;
  static_assert(Base::kTileM == 2 * kPanel && Base::kClusterBlocks <= 2);
  static_assert(Base::kGathers || Base::kClusterN == 1);
};

#define JAX_EXT_TRANSPOSED_GEMM_CONFIG                                                            \
  ::jax_ext::gemm::TransposedConfig<JAX_EXT_GEMM_CONFIG, GEMM_GROUPED, GEMM_WEIGHTS, GEMM_GRANULE, \
                                    GEMM_LEAST_GRANULES, GEMM_MOST_GRANULES, GEMM_BOX_ROWS>

struct StripWork : Work {
  int loaded_row, loaded_rows;  // The cluster's, among which this block's lie.
};

// Take it as a `const __grid_constant__` parameter.
template <typename Config>
struct Transposed {
  __device__ __forceinline__ StripWork work(RowSpan span) const {
    constexpr int kBlocks = Config::kClusterM;
    const int across = span.tile * kBlocks + (kBlocks > 1 ? cluster_rank() : 0);
    // TMA is several times slower outside an array, so a tile at the edge moves inwards.
    const int left = across * Config::kTileColumns, column = min(left, last_column);
    // Blocks that have the same columns take half of the rows each, or else write the same bits.
    const bool is_shared = Config::kClusterN > 1 || (kBlocks > 1 && span.tile == lone_tile);
    const bool is_halved = is_shared && span.rows > Config::kGranule;
    const RowSpan mine = is_halved ? PartOf(span, Config::kGranule, 2, cluster_rank()) : span;
    Work work{span.group, mine.first_row, column, mine.rows, columns - column,
              span.group == kNoGroup ? 0 : steps};
    if constexpr (!Config::kGathers) return {work, span.first_row, span.rows};
    work.repeated_columns = left - column, work.tiles_to_its_left = across;
    return {work, mine.first_row, mine.rows};
  }

  MaybeGathered<Config> x;
  TensorMap weights, second_weights;
  GroupTable* table;                     // A dense product ignores it.
  Strips strips;
  int steps, columns, last_column;
  int lone_tile;  // With columns for only one of a cluster's blocks, or -1.
};

template <typename Config>
struct TransposedMainloop {
  using Stage = typename Pipeline<Config>::Stage;

  __device__ __forceinline__ void prepare() const {
    if constexpr (!Config::kGathers) tma_prefetch(product.x);
    tma_prefetch(product.weights);
    if constexpr (Config::kWeights != Weights::kOne) tma_prefetch(product.second_weights);
  }

  __device__ __forceinline__ auto loader(const StripWork& work) const {
    return [=, *this](Producer<Config>& producer, int step) {
      const int boxes = Config::kGathers ? 0 : CeilDiv(work.loaded_rows, Config::kBoxRows);
      const int bytes = sizeof(Stage::a) + boxes * Config::kBoxRows * kRowBytes;
      producer.fill_step(bytes, [&](Stage& stage, Mbarrier& loaded) {
        fill(stage, loaded, work, boxes, step * kPanel);
      });
    };
  }

  __device__ __forceinline__ void gather(Gatherer<Config>& gatherer, const StripWork& work) const {
    gatherer.load_strip(product.x, work.row, work.rows, work.steps);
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
    const int term = Config::kWeights == Weights::kSummed && k >= product.steps * (kPanel / 2);
    k -= term * product.steps * (kPanel / 2);
    auto load_panel = [&](int panel) {
      constexpr bool kKMajor = Config::kMajorA == Major::kK;
      constexpr bool kIsPair = Config::kWeights == Weights::kPair;
      const TensorMap& map = (kIsPair ? panel : term) ? product.second_weights : product.weights;
      const int column = work.column * (1 + Config::kInterleaves) + (kIsPair ? 0 : panel * kPanel);
      load_for<Config::kClusterN, Config::kEvictA>(3, stage.a[panel], map, loaded, work.batch,
                                                   kKMajor ? column : k, kKMajor ? k : column);
    };
    if constexpr (Config::kClusterN > 1) {
      load_panel(cluster_rank());
    } else {
      load_panel(0), load_panel(1);
    }
    if constexpr (!Config::kGathers) {
      constexpr int kBlocks = Config::kClusterM, kBoxRows = Config::kBoxRows;
#pragma unroll 1
      for (int box = cluster_rank(); box < boxes; box += kBlocks) {
        load_for<kBlocks, Evict::kNormal>((1 << kBlocks) - 1, stage.b[0] + box * kBoxRows * kRowBytes,
                                          product.x, loaded, term, work.loaded_row + box * kBoxRows, k);
      }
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
