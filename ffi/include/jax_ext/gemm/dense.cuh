// What the dense products have in common: tiles that are dealt to clusters in turn, and the
// consumers' loop over them. The constants come from jax_ext/_gemm/dense.py.
#pragma once

#include "jax_ext/gemm/config.cuh"
#include "jax_ext/gemm/epilogue/split_k.cuh"
#include "jax_ext/gemm/epilogue/store.cuh"

namespace jax_ext::gemm {

struct Config : Tiling {
  static constexpr Major kMajorA = A_TRANSPOSED ? Major::kMN : Major::kK;
  static constexpr Major kMajorB = B_TRANSPOSED ? Major::kK : Major::kMN;
  static constexpr Evict kEvictA = A_READ_ONCE ? Evict::kFirst : Evict::kNormal;
  static constexpr Evict kEvictB = B_READ_ONCE ? Evict::kFirst : Evict::kNormal;
};

constexpr int kConsumers = Pipeline<Config>::kConsumers;
constexpr int kThreads = 128 * (kConsumers + 1);
constexpr int kClusterBlocks = CLUSTER_M * CLUSTER_N * SPLIT_K;
static_assert(SPLIT_K == 1 || CLUSTER_M * CLUSTER_N == 1);

struct NoControl {};

struct DenseTiles {
  RasterSchedule schedule;    // Over the clusters' tiles.
  int steps;                  // Panels along K.
  int last_row, last_column;  // Of a tile's corner.
  int step_bytes;

  static __device__ __forceinline__ int first() { return blockIdx.x / kClusterBlocks; }
  static __device__ __forceinline__ int stride() { return gridDim.x / kClusterBlocks; }

  __device__ __forceinline__ Tile
  corner(Tile tile, ClusterCoord<Config> coord = ClusterCoord<Config>()) const {
    return coord.corner(tile, last_row, last_column);
  }
};

// A result in this GPU's memory.
struct LocalResult {
  static constexpr bool kReports = false;

  __device__ __forceinline__ const TensorMap& map(Tile) const { return out; }
  __device__ __forceinline__ int batch(Tile tile) const { return tile.batch; }

  const TensorMap& out;
};

// The consumers' work: `steps` stages for each of this block's tiles, whose corners are
// `tiles[index]`. If the result `kReports`, a tile's stores are spread over the next tile's steps,
// and each warp then calls `result.report(index)`.
template <typename Storage, typename Tiles, typename Result>
__device__ __forceinline__ void multiply_tiles(Storage& storage, const Tiles& tiles, int steps,
                                               int warp, Result result) {
  static_assert(sizeof(Storage) == SHARED_BYTES);
  static_assert(SPLIT_K == 1 || sizeof(storage.stages) >= TILE_M * TILE_N * sizeof(float));
  using Output = WarpOutput<OUT, TILE_N>;
  constexpr int kEpilogueSteps = Output::kChunks + Result::kReports;
  // In steps. That is time enough for a link to carry a chunk from every block.
  constexpr int kWidestGap = 12;
  const int gap = Result::kReports ? max(1, min(steps / kEpilogueSteps, kWidestGap)) : 1;
  Consumer<Config> consumer(storage.pipeline(), warp / 4);
  Output output(storage.staging[warp]);
  Accumulator<TILE_N> sum;

  int unstored = -1;  // The tile that `output` holds.
  Tile tile;
  auto epilogue_step = [&](int i) JAX_EXT_INLINE {
    if (unstored < 0) return;
    if (i == 0) tile = tiles[unstored];
    if (i < Output::kChunks) {
      output.store_chunk(i, result.map(tile), result.batch(tile), tile.row + warp * kWarpRows,
                         tile.column);
    } else if constexpr (Result::kReports) {
      result.report(unstored);
    }
  };
  auto store_all = [&]() JAX_EXT_INLINE {
#pragma unroll
    for (int i = 0; i < kEpilogueSteps; ++i) epilogue_step(i);
    unstored = -1;
  };

  auto start = [&](auto& stage, int step) { consumer.start_mma(sum, stage, step > 0); };

  // A 32-bit result has no room in registers beside the next tile, and a split has no next tile.
  constexpr bool kStoreDuringNextTile = sizeof(OUT) == 2 && SPLIT_K == 1;
  for (int i = tiles.first(); i < tiles.schedule.count(); i += tiles.stride()) {
    consumer.multiply<kStoreDuringNextTile ? kEpilogueSteps : 0>(sum, steps, start, epilogue_step,
                                                                 gap);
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

}  // namespace jax_ext::gemm
