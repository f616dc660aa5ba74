// The main loop of every matrix product: one thread loads operands into a ring of stages, and
// each consumer warpgroup multiplies 64 rows. It knows nothing of where tiles come from or go.
//
// A Config has: In, kTileM, kTileN, kStages, kMajorA, kMajorB, and the cluster's extent in tiles,
// kClusterM and kClusterN, of which at most one exceeds 1.
#pragma once

#include "jax_ext/hopper.cuh"

namespace jax_ext::gemm {

// Operands move in panels of 64 x 64 elements, whose rows are the 128 bytes of the widest swizzle.
// Either layout of an operand thus needs the same box, and a transpose costs nothing.
constexpr int kPanel = 64;
constexpr int kPanelBytes = kPanel * kPanel * 2;

// A tile's place in an operand of shape (batch, MN, K) or (batch, K, MN).
struct Operand {
  const TensorMap& map;
  int batch, mn, k;
};

template <typename Config>
struct Ring {
  static constexpr int kConsumers = Config::kTileM / kPanel;
  static constexpr int kBlocks = Config::kClusterM * Config::kClusterN;
  static_assert(Config::kClusterM == 1 || Config::kClusterN == 1);

  struct alignas(1024) Stage {
    unsigned char a[Config::kTileM / kPanel][kPanelBytes];
    unsigned char b[Config::kTileN / kPanel][kPanelBytes];
  };

  struct Barriers {
    Mbarrier loaded[Config::kStages], consumed[Config::kStages];

    // A stage is free when every consumer warp of the cluster has left it, because a multicast
    // overwrites it in all the blocks.
    __device__ void init() {
      for (int stage = 0; stage < Config::kStages; ++stage) {
        loaded[stage].init(1);
        consumed[stage].init(4 * kConsumers * kBlocks);
      }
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
  __device__ explicit Producer(Ring<Config> ring) : ring_(ring) {}

  __device__ __forceinline__ void load_step(Operand a, Operand b) {
    wait_until_free();
    auto& stage = ring_.stages[ring_.stage];
    ring_.barriers.loaded[ring_.stage].arrive_expecting(sizeof stage - (64 - A_ROWS) * 128);
    load<Config::kMajorA, Config::kClusterN, Evict(EVICT_A)>(stage.a, a);
    load<Config::kMajorB, Config::kClusterM, Evict(EVICT_B)>(stage.b, b);
    ring_.advance();
  }

  // Keeps the block alive until the other blocks' consumers have stopped signalling it.
  __device__ void drain() {
    if constexpr (Ring<Config>::kBlocks > 1) {
      for (int i = 0; i < Config::kStages; ++i, ring_.advance()) wait_until_free();
    }
  }

 private:
  // A new barrier counts the phase before its first as ended, so the first lap does not wait.
  __device__ __forceinline__ void wait_until_free() {
    ring_.barriers.consumed[ring_.stage].wait(ring_.parity ^ 1);
  }

  // The `kSharers` blocks that need the same panels take turns to load one for all.
  template <Major kMajor, int kSharers, Evict kEvict, int kPanels>
  __device__ __forceinline__ void load(unsigned char (&panels)[kPanels][kPanelBytes], Operand at) {
    Mbarrier& loaded = ring_.barriers.loaded[ring_.stage];
#pragma unroll
    for (int turn = 0; turn < kPanels; turn += kSharers) {
      const int panel = turn + (kSharers > 1 ? cluster_rank() : 0);
      if (kPanels % kSharers != 0 && panel >= kPanels) break;
      const int mn = at.mn + panel * kPanel;
      const int row = kMajor == Major::kK ? mn : at.k, column = kMajor == Major::kK ? at.k : mn;
      if constexpr (kSharers > 1) {
        tma_load_multicast<kEvict>(panels[panel], at.map, loaded, (1 << kSharers) - 1, at.batch,
                                   row, column);
      } else {
        tma_load<kEvict>(panels[panel], at.map, loaded, at.batch, row, column);
      }
    }
  }

  Ring<Config> ring_;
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
    if constexpr (Ring<Config>::kBlocks > 1) {
      if (lane < Ring<Config>::kBlocks) ring_.barriers.consumed[stage].arrive_at(lane);
    } else {
      if (lane == 0) ring_.barriers.consumed[stage].arrive();
    }
  }

  Ring<Config> ring_;
  int warpgroup_, newest_ = 0;
};

}  // namespace jax_ext::gemm
