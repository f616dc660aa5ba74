// The main loop of every matrix product: one thread loads operands into a ring of stages, and
// each consumer warpgroup multiplies 64 rows. It knows nothing of where tiles come from or go.
//
// A Config has: In, kTileM, kTileN, kStages, kMajorA, kMajorB, kEvictA, kEvictB, and the
// cluster's extent in tiles, kClusterM and kClusterN.
#pragma once

#include "jax_ext/hopper.cuh"

namespace jax_ext::gemm {

// Operands lie in panels of 64 x 64 elements, whose rows are the 128 bytes of the widest swizzle.
// wgmma reads a panel either way round, so a transpose costs nothing.
constexpr int kPanel = 64;
constexpr int kRowBytes = 128;
constexpr int kPanelBytes = kPanel * kRowBytes;

// A tile's place in an operand of shape (batch, MN, K) or (batch, K, MN). With S blocks sharing
// the tile, the map's box is (1, tile / S, 64) or (1, 64 / S, 64).
struct Operand {
  const TensorMap& map;
  int batch, mn, k;
};

// A block's place in its cluster. The blocks of a row share A's tile, and those of a column B's.
template <typename Config>
struct Seat {
  static constexpr int kRows = Config::kClusterM, kColumns = Config::kClusterN;

  __device__ __forceinline__ Seat()
      : row(cluster_rank() % unsigned(kRows)),
        column(cluster_rank() / unsigned(kRows) % kColumns) {}

  __device__ __forceinline__ uint16_t column_mask() const {
    return ((1 << kRows) - 1) << column * kRows;
  }
  __device__ __forceinline__ uint16_t row_mask() const {
    return ((1 << kRows * kColumns) - 1) / ((1 << kRows) - 1) << row;
  }

  int row, column;
};

template <typename Config>
struct Ring {
  static constexpr int kConsumers = Config::kTileM / kPanel;
  // The blocks that load for each other, this one included.
  static constexpr int kPartners = Config::kClusterM + Config::kClusterN - 1;

  struct alignas(1024) Stage {
    unsigned char a[Config::kTileM / kPanel][kPanelBytes];
    unsigned char b[(Config::kTileN + kPanel - 1) / kPanel][kPanelBytes];
  };

  struct Barriers {
    Mbarrier loaded[Config::kStages], consumed[Config::kStages];

    // A stage is free when every partner's consumer warps have left it, because a multicast
    // overwrites it in all of them.
    __device__ void init(int stage) {
      loaded[stage].init(1);
      consumed[stage].init(4 * kConsumers * kPartners);
    }
  };

  __device__ __forceinline__ void advance() {
    if (++stage == Config::kStages) stage = 0, parity ^= 1;
  }

  Stage* stages;
  Barriers& barriers;
  int stage = 0;
  uint32_t parity = 0;
};

// Used by one thread of each block. Blocks of a cluster must load the same number of steps.
template <typename Config>
class Producer {
 public:
  // A step brings `step_bytes`. That is less than a stage if a box was cut down to a short operand.
  __device__ Producer(Ring<Config> ring, int step_bytes) : ring_(ring), step_bytes_(step_bytes) {}

  __device__ __forceinline__ void load_step(Operand a, Operand b) {
    wait_until_free();
    auto& stage = ring_.stages[ring_.stage];
    ring_.barriers.loaded[ring_.stage].arrive_expecting(step_bytes_);
    load<Config::kMajorA, Config::kTileM, Config::kClusterN, Config::kEvictA>(
        stage.a[0], a, seat_.column, seat_.row_mask());
    load<Config::kMajorB, Config::kTileN, Config::kClusterM, Config::kEvictB>(
        stage.b[0], b, seat_.row, seat_.column_mask());
    ring_.advance();
  }

  // Keeps the block alive until the other blocks' consumers have stopped signalling it.
  __device__ void drain() {
    if constexpr (Ring<Config>::kPartners > 1) {
      for (int i = 0; i < Config::kStages; ++i, ring_.advance()) wait_until_free();
    }
  }

 private:
  // A new barrier counts the phase before its first as ended, so the first lap does not wait.
  __device__ __forceinline__ void wait_until_free() {
    ring_.barriers.consumed[ring_.stage].wait(ring_.parity ^ 1);
  }

  // Each of the `kSharers` blocks that need a tile loads one share of its rows for them all.
  template <Major kMajor, int kExtent, int kSharers, Evict kEvict>
  __device__ __forceinline__ void load(unsigned char* tile, Operand at, int share,
                                       uint16_t sharers) {
    Mbarrier& loaded = ring_.barriers.loaded[ring_.stage];
    auto copy = [&](unsigned char* to, int row, int column) {
      if constexpr (kSharers > 1) {
        tma_load_multicast<kEvict>(to, at.map, loaded, sharers, at.batch, row, column);
      } else {
        tma_load<kEvict>(to, at.map, loaded, at.batch, row, column);
      }
    };
    if constexpr (kMajor == Major::kK) {
      const int first = share * (kExtent / kSharers);
      copy(tile + first * kRowBytes, at.mn + first, at.k);
    } else {
      const int first = share * (kPanel / kSharers);
#pragma unroll
      for (int mn = 0; mn < kExtent; mn += kPanel) {
        copy(tile + (mn + first) * kRowBytes, at.k + first, at.mn + mn);
      }
    }
  }

  Ring<Config> ring_;
  Seat<Config> seat_;
  int step_bytes_;
};

// Used by all threads of a consumer warpgroup.
template <typename Config>
class Consumer {
 public:
  using Sum = Accumulator<Config::kTileN>;

  __device__ Consumer(Ring<Config> ring, int warpgroup) : ring_(ring), warpgroup_(warpgroup) {}

  // Sets `sum` to the product over the next `steps` stages, at least one. Calls `errand(0)` to
  // `errand(kErrands - 1)` while the first steps keep the tensor cores busy.
  template <int kErrands, typename Errand>
  __device__ __forceinline__ void multiply(Sum& sum, int steps, Errand errand) {
    start_step(sum, false);
#pragma unroll
    for (int i = 0; i < kErrands; ++i) {
      if (i > 0 && i < steps) next_step(sum);
      errand(i);
    }
#pragma unroll 1
    for (int step = kErrands > 1 ? kErrands : 1; step < steps; ++step) next_step(sum);
    wgmma_wait<0>(sum);
    release(newest_);
  }

 private:
  __device__ __forceinline__ void start_step(Sum& sum, bool accumulate) {
    auto& stage = ring_.stages[ring_.stage];
    const WgmmaTile<Config::kMajorA> a(stage.a[warpgroup_], kPanelBytes);
    const WgmmaTile<Config::kMajorB> b(stage.b, kPanelBytes);
    ring_.barriers.loaded[ring_.stage].wait(ring_.parity);
    wgmma_fence(sum);
#pragma unroll
    for (int slice = 0; slice < kPanel / 16; ++slice) {
      wgmma<typename Config::In>(sum, a.advanced(slice), b.advanced(slice),
                                 accumulate || slice > 0);
    }
    wgmma_commit();
    newest_ = ring_.stage;
    ring_.advance();
  }

  // The new step is queued before the previous one is awaited, so the tensor cores never drain.
  __device__ __forceinline__ void next_step(Sum& sum) {
    const int previous = newest_;
    start_step(sum, true);
    wgmma_wait<1>(sum);
    release(previous);
  }

  __device__ __forceinline__ void release(int stage) {
    const int lane = threadIdx.x % 32;
    if constexpr (Ring<Config>::kPartners > 1) {
      const Seat<Config> seat;
      const uint32_t partners = seat.row_mask() | seat.column_mask();
      if (partners >> lane & 1) ring_.barriers.consumed[stage].arrive_at(lane);
    } else {
      if (lane == 0) ring_.barriers.consumed[stage].arrive();
    }
  }

  Ring<Config> ring_;
  int warpgroup_, newest_ = 0;
};

}  // namespace jax_ext::gemm
