// What every main loop is made of: one thread loads operands into a pipeline of stages, and each
// consumer warpgroup multiplies 64 rows. It knows nothing of where tiles come from or go.
#pragma once

#include "jax_ext/gemm/work.h"
#include "jax_ext/hopper.cuh"

// For lambdas that run while a wgmma is in flight. A real call there makes ptxas serialise them
// all.
#define JAX_EXT_INLINE __attribute__((always_inline))

namespace jax_ext::gemm {

// Operands lie in panels of 64 x 64 elements, whose rows are the 128 bytes of the widest swizzle.
// wgmma reads a panel either way round, so a transpose costs nothing.
constexpr int kPanel = 64;
constexpr int kRowBytes = 128;
constexpr int kPanelBytes = kPanel * kRowBytes;
constexpr int kSlices = 4;  // Of a row, each contracted by one instruction.

// A tile's place in an operand of shape (..., MN, K) or (..., K, MN). With S blocks sharing the
// tile, the map's box is (..., tile / S, 64) or (..., 64 / S, the tile's width up to 64).
template <int kOuter>
struct Operand {
  const TensorMap& map;
  Outer<kOuter> outer;
  int mn, k;
};

template <typename Config>
__device__ __forceinline__ int cluster_index() {
  return blockIdx.x / Config::kClusterBlocks;
}
template <typename Config>
__device__ __forceinline__ int cluster_count() {
  return gridDim.x / Config::kClusterBlocks;
}

// A block's place in its cluster. The blocks of a row share A's tile, and those of a column B's.
template <typename Config>
struct ClusterCoord {
  static constexpr int kRows = Config::kClusterM, kColumns = Config::kClusterN;

  __device__ __forceinline__ explicit ClusterCoord(unsigned rank = cluster_rank())
      : row(rank % kRows), column(rank / kRows % kColumns) {}

  __device__ __forceinline__ uint16_t column_mask() const {
    return ((1 << kRows) - 1) << column * kRows;
  }
  __device__ __forceinline__ uint16_t row_mask() const {
    return ((1 << kRows * kColumns) - 1) / ((1 << kRows) - 1) << row;
  }

  int row, column;
};

template <typename Config>
struct Pipeline {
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
    //
    // One thread of each consumer warp calls this. The lanes of one warp would take turns.
    __device__ __forceinline__ void init(int warp) {
#pragma unroll 1
      for (int stage = warp; stage < Config::kStages; stage += 4 * Config::kConsumers) {
        loaded[stage].init_unfenced(1 + 32 * Config::kGatherWarps);
        consumed[stage].init_unfenced(4 * Config::kConsumers * kPartners);
      }
      Mbarrier::fence_init();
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

// Loads one box for the `kSharers` blocks whose bits are in `sharers`.
template <int kSharers, Evict kEvict, typename... Index>
__device__ __forceinline__ void load_for(uint16_t sharers, void* to, const TensorMap& map,
                                         Mbarrier& loaded, Index... index) {
  if constexpr (kSharers > 1) {
    tma_load_multicast<kEvict>(to, map, loaded, sharers, index...);
  } else {
    tma_load<kEvict>(to, map, loaded, index...);
  }
}

// Used by one thread of each block. Blocks of a cluster must load the same number of steps.
template <typename Config>
class Producer {
 public:
  using Operand = gemm::Operand<Config::kOuter>;

  __device__ explicit Producer(Pipeline<Config> pipeline) : pipeline_(pipeline) {}

  // Waits until the next stage is free, and says which it is. A new barrier counts the phase
  // before its first as ended, so the first lap does not wait.
  __device__ __forceinline__ int await_stage() {
    pipeline_.barriers.consumed[pipeline_.stage].wait(pipeline_.parity ^ 1);
    return pipeline_.stage;
  }

  // `fill(stage, barrier)` starts this block's share of the copies, which together bring `bytes`.
  template <typename Fill>
  __device__ __forceinline__ void fill_step(int bytes, Fill fill) {
    const int stage = await_stage();
    pipeline_.barriers.loaded[stage].arrive_expecting(bytes);
    fill(pipeline_.stages[stage], pipeline_.barriers.loaded[stage]);
    pipeline_.advance();
  }

  // Loads B's tile, beside an A that is gathered.
  __device__ __forceinline__ void load_step(Operand b) {
    fill_step(sizeof(Pipeline<Config>::Stage::b),
              [&](auto& stage, Mbarrier& loaded) { load_b(stage.b[0], b, loaded); });
  }

  // Loads both tiles. `bytes` is less than a stage if a box was cut down to a short operand.
  __device__ __forceinline__ void load_step(int bytes, Operand a, Operand b) {
    fill_step(bytes, [&](auto& stage, Mbarrier& loaded) {
      load_a(stage.a[0], a, loaded), load_b(stage.b[0], b, loaded);
    });
  }

  // For a `fill`: this block's share of a tile.
  __device__ __forceinline__ void load_a(unsigned char* tile, Operand a, Mbarrier& loaded) const {
    load<Config::kMajorA, Config::kTileM, Config::kClusterN, Config::kEvictA>(
        tile, a, loaded, coord_.column, coord_.row_mask());
  }
  template <int kExtent = Config::kTileN>
  __device__ __forceinline__ void load_b(unsigned char* tile, Operand b, Mbarrier& loaded) const {
    load<Config::kMajorB, kExtent, Config::kClusterM, Config::kEvictB>(tile, b, loaded, coord_.row,
                                                                       coord_.column_mask());
  }

  // In a cluster of several rows and columns, only the last step may be empty. With no load to wait
  // for, this block's release could count for a partner's lap that a third block has yet to leave.
  __device__ __forceinline__ void skip_step() {
    fill_step(0, [](auto&, Mbarrier&) {});
  }

  // Keeps the block alive until the other blocks' consumers have stopped signalling it.
  __device__ void drain() {
    if constexpr (Pipeline<Config>::kPartners > 1) {
#pragma unroll 1
      for (int i = 0; i < Config::kStages; ++i, pipeline_.advance()) await_stage();
    }
  }

 private:
  // Each of the `kSharers` blocks that need a tile loads one share of its rows for them all.
  template <Major kMajor, int kExtent, int kSharers, Evict kEvict>
  static __device__ __forceinline__ void load(unsigned char* tile, Operand at, Mbarrier& loaded,
                                              int share, uint16_t sharers) {
    auto copy = [&](unsigned char* to, int row, int column) {
      at.outer.apply([&](auto... outer) {
        load_for<kSharers, kEvict>(sharers, to, at.map, loaded, outer..., row, column);
      });
    };
    if constexpr (kMajor == Major::kK) {
      static_assert(kExtent / kSharers % 8 == 0, "a share must start where the swizzle does");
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

  Pipeline<Config> pipeline_;
  ClusterCoord<Config> coord_;
};

// `step(0)` to `step(kCount - 1)` run `gap` steps of a main loop apart, while those keep the tensor
// cores busy; unless `kUnroll`, from one copy of its code. `load(i)` comes a gap before `step(i)`,
// and `after()` follows them all.
template <int kCount, bool kUnroll, typename Load, typename Step, typename After>
struct Interleaved {
  Load load;
  Step step;
  After after;
  int gap, delay;
};

// A barrier for `kThreads` consumer threads. Those in use at once need different `id`s, from 1.
template <int kThreads>
__device__ __forceinline__ void sync_consumers(int id) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "n"(kThreads) : "memory");
}

// Used by all threads of a consumer warpgroup.
template <typename Config>
class Consumer {
 public:
  using Stage = typename Pipeline<Config>::Stage;

  __device__ Consumer(Pipeline<Config> pipeline, int warpgroup)
      : pipeline_(pipeline),
        warpgroup_(warpgroup),
        first_a_(pipeline.stages->a[warpgroup], kPanelBytes),
        first_b_(pipeline.stages->b[0], kPanelBytes) {}

  // Waits until the next stage is loaded, and says which it is.
  __device__ __forceinline__ int await_stage() {
    pipeline_.barriers.loaded[pipeline_.stage].wait(pipeline_.parity);
    return pipeline_.stage;
  }

  // The stage that `await_stage` will name.
  __device__ __forceinline__ int next_stage() const { return pipeline_.stage; }

  // Whether the stage after that needs no `await_stage`.
  __device__ __forceinline__ bool has_following_stage() const {
    Pipeline<Config> ahead = pipeline_;
    ahead.advance();
    return ahead.barriers.loaded[ahead.stage].has_ended(ahead.parity);
  }

  __device__ __forceinline__ Stage& stage(int index) const { return pipeline_.stages[index]; }
  __device__ __forceinline__ int warpgroup() const { return warpgroup_; }

  // Gives back the stage that `await_stage` named, and moves on.
  __device__ __forceinline__ void leave_stage() {
    release(pipeline_.stage);
    pipeline_.advance();
  }

  // For several stages at once: waits for the next and moves on. `release` gives it back.
  __device__ __forceinline__ int take_stage() {
    const int stage = await_stage();
    pipeline_.advance();
    return stage;
  }

  // Starts the product of this warpgroup's rows with kN columns, over the first kCount slices.
  // Only a K-major B may start at a `first_column`, which is a multiple of 8.
  template <int kCount = kSlices, int kN>
  __device__ __forceinline__ void start_mma(Accumulator<kN>& sum, int stage, bool accumulate,
                                            int first_column = 0) const {
    const auto a = first_a_.moved(stage, sizeof(Stage));
    const auto b = first_b_.moved(stage, sizeof(Stage)).moved(first_column, kRowBytes);
    wgmma_fence(sum);
#pragma unroll
    for (int slice = 0; slice < kCount; ++slice) {
      wgmma<typename Config::In>(sum, a.advanced(slice), b.advanced(slice),
                                 accumulate || slice > 0);
    }
    wgmma_commit();
  }

  // Sets `sum` to the product over the next `steps` stages, at least one. `start(stage, step)`
  // calls `start_mma` once.
  template <int kN, typename Start, int kEpilogueSteps, bool kUnroll, typename... Hooks>
  __device__ __forceinline__ void multiply(
      Accumulator<kN>& sum, int steps, Start start,
      Interleaved<kEpilogueSteps, kUnroll, Hooks...> epilogue) {
    int newest;
    auto start_step = [&](int step) JAX_EXT_INLINE {
      newest = await_stage();
      start(newest, step);
      pipeline_.advance();
    };
    // The new step is queued before the previous one is awaited, so the tensor cores never drain.
    auto next_step = [&](int step) JAX_EXT_INLINE {
      __builtin_assume(step > 0);
      const int previous = newest;
      start_step(step);
      wgmma_wait<1>(sum);
      release(previous);
    };

    start_step(0);
    int step = 1;
#pragma unroll(kUnroll ? 8 : 1)
    for (int i = 0; i < kEpilogueSteps; ++i) {
      // At the end of the turn before, ptxas would wait for these loads at once.
      epilogue.load(i);
#pragma unroll 1
      for (; step <= epilogue.delay + i * epilogue.gap && step < steps; ++step) next_step(step);
      epilogue.step(i);
    }
    epilogue.after();
#pragma unroll 1
    for (; step < steps; ++step) next_step(step);
    wgmma_wait<0>(sum);
    release(newest);
  }

  __device__ __forceinline__ void release(int stage) {
    const int lane = threadIdx.x % 32;
    if constexpr (Pipeline<Config>::kPartners > 1) {
      const ClusterCoord<Config> coord;
      const uint32_t partners = coord.row_mask() | coord.column_mask();
      if (partners >> lane & 1) pipeline_.barriers.consumed[stage].arrive_at(lane);
    } else {
      if (lane == 0) pipeline_.barriers.consumed[stage].arrive();
    }
  }

 private:
  Pipeline<Config> pipeline_;
  int warpgroup_;
  WgmmaTile<Config::kMajorA> first_a_;  // In the first stage.
  WgmmaTile<Config::kMajorB, Config::kSwizzleB> first_b_;
};

}  // namespace jax_ext::gemm
