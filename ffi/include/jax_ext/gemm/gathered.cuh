// Gathered rows times their group's weights, or two sets of weights. jax_ext/_gemm/gathered.py is
// the host's side.
//
// Each gathered row makes a step about 3 cycles longer, three times as much as one from TMA. So the
// rows are the tile's short side, and a cluster's blocks share the weights.
#pragma once

#include "jax_ext/gemm/dense.cuh"
#include "jax_ext/gemm/scheduler/posted.cuh"

namespace jax_ext::gemm {

// With two products, the tile's panels take turns between them, or if `kInterleaves` its columns.
template <typename Base, int kProducts_, bool kInterleaves_>
struct GatheredConfig : Base {
  static constexpr int kProducts = kProducts_, kTileColumns = Base::kTileN / kProducts;
  static constexpr bool kInterleaves = kInterleaves_;
  static_assert(Base::kTileM == 2 * kPanel && Base::kTileN % (2 * kPanel) == 0);
  static_assert(Base::kGathers && Base::kClusterM <= 2 && Base::kClusterN == 1);
};

#define JAX_EXT_GATHERED_GEMM_CONFIG \
  ::jax_ext::gemm::GatheredConfig<JAX_EXT_GEMM_CONFIG, GEMM_PRODUCTS, GEMM_INTERLEAVES>

struct GatheredWork : Work {
  bool shares_weights;
};

// Take it as a `const __grid_constant__` parameter.
template <typename Config>
struct Gathered {
  // A cluster's blocks divide a strip's rows. But a strip that one block can hold would leave both
  // waiting for the weights, so they take two of its tiles at once, and none at the second's turn.
  __device__ __forceinline__ GatheredWork work(RowSpan span) const {
    bool shares = Config::kClusterM > 1;
    int tile = span.tile;
    if (shares && span.rows <= Config::kTileM && (tile | 1) < strips.schedule.strips.tiles_across) {
      if (tile % 2) return {};
      shares = false, tile += cluster_rank();
    }
    // The second block may get no rows.
    const RowSpan mine = shares ? PartOf(span, kPanel, 2, cluster_rank()) : span;
    // TMA is several times slower outside an array, so a tile at the edge moves inwards.
    const int left = tile * Config::kTileColumns, column = min(left, last_column);
    return {{.batch = span.group,
             .row = mine.rows > 0 ? mine.first_row : span.first_row,
             .column = column,
             .rows = mine.rows,
             .columns = columns - column,
             .steps = span.group == kNoGroup ? 0 : steps,
             .repeated_columns = left - column,
             .tiles_to_its_left = tile},
            shares};
  }

  GatheredRows x;
  TensorMap weights[Config::kProducts];
  GroupTable* table;
  Strips strips;
  int steps, columns, last_column;
};

template <typename Config>
struct GatheredMainloop {
  using Stage = typename Pipeline<Config>::Stage;

  __device__ __forceinline__ void prepare() const {
    for (const TensorMap& map : product.weights) tma_prefetch(map);
  }

  __device__ __forceinline__ auto loader(const GatheredWork& work) const {
    return [=, *this](Producer<Config>& producer, int step) {
      producer.fill_step(sizeof(Stage::b), [&](Stage& stage, Mbarrier& loaded) {
        if (work.shares_weights) {
          fill<2>(stage, loaded, work, step * kPanel);
        } else {
          fill<1>(stage, loaded, work, step * kPanel);
        }
      });
    };
  }

  template <int kSharers>
  __device__ __forceinline__ void fill(Stage& stage, Mbarrier& loaded, const Work& work,
                                       int k) const {
    constexpr int kOwn = Config::kTileN / kPanel / kSharers;
    constexpr int kArrays = Config::kInterleaves ? 1 : Config::kProducts;
    constexpr bool kKMajor = Config::kMajorB == Major::kK;
#pragma unroll
    for (int i = 0; i < kOwn; ++i) {
      const int panel = i + (kSharers > 1 ? cluster_rank() * kOwn : 0);
      const int column = work.column * (1 + Config::kInterleaves) + panel / kArrays * kPanel;
      load_for<kSharers, Config::kEvictB>(0b11, stage.b[panel], product.weights[panel % kArrays],
                                          loaded, work.batch, kKMajor ? column : k,
                                          kKMajor ? k : column);
    }
  }

  __device__ __forceinline__ void gather(Gatherer<Config>& gatherer, const Work& work) const {
    gatherer.load_rows(product.x, work.row, work.rows, work.steps);
  }

  // A warpgroup without rows only passes the stages on, and leaves the tensor cores to the other.
  __device__ __forceinline__ void multiply(Consumer<Config>& consumer, const Work& work,
                                           auto interleaved, auto use) const {
    if (consumer.warpgroup() * kPanel < work.rows) {
      WholeTiles<Config>().multiply(consumer, work, interleaved, use);
    } else {
      Accumulator<8> none{};
      consumer.multiply(none, work.steps, [](int, int) {}, interleaved);
      use(none);
    }
  }

  const Gathered<Config>& product;
};

template <typename Config, typename Epilogue>
__device__ __forceinline__ void run(const Gathered<Config>& product, Epilogue epilogue) {
  const auto tiles = product.strips.template tiles<true>(product.table);
  run<Config>(posted<Config, true>(tiles, product), GatheredMainloop<Config>{product}, epilogue);
}

}  // namespace jax_ext::gemm
