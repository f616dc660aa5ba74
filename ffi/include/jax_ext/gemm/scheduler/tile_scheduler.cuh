// Hands out tiles whose number and length only the device knows. One warp of each cluster claims a
// tile and posts it to the cluster's producers. Each passes it to its consumers with the tile's
// first stage, so a tile takes at least one stage, and so does the end.
#pragma once

#include "groups.h"
#include "jax_ext/gemm/roles.cuh"

namespace jax_ext::gemm {

// Tiles of a GroupTable. They differ in length, so a cluster claims the next when it needs one.
template <typename Schedule>
struct DynamicTileScheduler {
  // A whole warp calls these, with indices that only grow.
  __device__ __forceinline__ int index_after(int, int clusters) const {
    int claimed = 0;
    if (threadIdx.x % 32 == 0) claimed = atomicAdd(&table->claimed_tiles, 1);
    return clusters + __shfl_sync(~0u, claimed, 0);
  }

  __device__ __forceinline__ RowSpan operator[](int index) {
    for (int passed = 32; passed == 32;) {
      const int mine = cursor + 1 + threadIdx.x % 32;
      passed = __popc(__ballot_sync(~0u, mine < spans && table->spans()[mine].tile <= index));
      cursor += passed;
    }
    const RowSpan span = table->spans()[cursor];
    return span.rows == kFinished ? span : schedule.work(span, index - span.tile);
  }

  Schedule schedule;
  GroupTable* table;
  int spans, cursor = 0;
};

// Tiles of a dense product, dealt in turn. That needs no table.
struct StaticTileScheduler : DenseSchedule {
  __device__ __forceinline__ int index_after(int index, int clusters) const {
    return index + clusters;
  }
};

// The tiles of a product that keeps its rows, grouped or dense.
struct Strips {
  template <bool kGrouped>
  __device__ __forceinline__ auto tiles(GroupTable* table) const {
    if constexpr (kGrouped) {
      return DynamicTileScheduler<StripSchedule>{schedule.strips, table, spans};
    } else {
      return StaticTileScheduler{schedule};
    }
  }

  DenseSchedule schedule;
  int spans;
};

// Lives in shared memory.
template <typename Config>
class SchedulerPipeline {
 public:
  __device__ void init() {
    posted_.init(1);
    wanted_.init(kBlocks);
  }

  // The body of the producer's warpgroup. `load(work)(producer, step)` loads one of a tile's
  // `steps_of(work)` steps, which may be none.
  template <typename Tiles, typename Steps, typename Load>
  __device__ __forceinline__ void run_producer(int warp, Pipeline<Config> pipeline, Tiles tiles,
                                               Steps steps_of, Load load) {
    if (warp == 1 && cluster_rank() == 0) post(tiles);
    if (warp == 0 && threadIdx.x % 32 == 0) produce(Producer<Config>(pipeline), steps_of, load);
  }

  // Waits for the next tile's first stage. If it has no steps, the caller leaves that stage.
  __device__ __forceinline__ RowSpan next(Consumer<Config>& consumer) const {
    const RowSpan work = of_stage_[consumer.await_stage()];
    // One lane releases the stage for all, and a shuffle does not order the others' reads.
    __syncwarp();
    // Uniform values stay out of vector registers.
    auto uniform = [](int value) { return __shfl_sync(~0u, value, 0); };
    return {uniform(work.group), uniform(work.first_row), uniform(work.rows), uniform(work.tile)};
  }

 private:
  static constexpr int kBlocks = Config::kClusterM * Config::kClusterN;
  // A claim this many steps before a tile's last load arrives in time. An earlier one could take
  // a tile that another cluster would have started sooner.
  static constexpr int kLeadSteps = 6;

  template <typename Tiles>
  __device__ __forceinline__ void post(Tiles tiles) {
    const int lane = threadIdx.x % 32;
    int index = blockIdx.x / kBlocks;
    for (uint32_t parity = 0;; parity ^= 1) {
      const RowSpan work = tiles[index];
      if constexpr (kBlocks > 1) {
        if (lane < kBlocks) {
          asm volatile(
              "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 "
              "[%0], {%2, %3, %4, %5}, [%1];" ::"r"(cluster_address(&mailbox_, lane)),
              "r"(cluster_address(&posted_, lane)), "r"(work.group), "r"(work.first_row),
              "r"(work.rows), "r"(work.tile)
              : "memory");
        }
      } else if (lane == 0) {
        mailbox_ = work;
        posted_.arrive();
      }
      if (work.rows == kFinished) return;
      wanted_.wait(parity);
      // No lane may still wait for this phase when the next tile is posted.
      __syncwarp();
      index = tiles.index_after(index, gridDim.x / kBlocks);
    }
  }

  template <typename Steps, typename Load>
  __device__ __forceinline__ void produce(Producer<Config> producer, Steps steps_of, Load load) {
    for (uint32_t parity = 0;; parity ^= 1) {
      if constexpr (kBlocks > 1) posted_.arrive_expecting(sizeof(RowSpan));
      posted_.wait(parity);
      const RowSpan work = mailbox_;
      of_stage_[producer.await_stage()] = work;
      if (work.rows == kFinished) break;

      const int steps = steps_of(work);
      if (steps <= kLeadSteps) ask_for_next();
      if (steps == 0) producer.skip_step();
      const auto load_step = load(work);
#pragma unroll 1
      for (int step = 0; step < steps; ++step) {
        load_step(producer, step);
        if (steps - step == kLeadSteps + 1) ask_for_next();
      }
    }
    producer.skip_step();
    producer.drain();
  }

  __device__ __forceinline__ void ask_for_next() {
    if constexpr (kBlocks > 1) {
      wanted_.arrive_at(0);
    } else {
      wanted_.arrive();
    }
  }

  RowSpan mailbox_, of_stage_[Config::kStages];
  Mbarrier posted_, wanted_;
};

}  // namespace jax_ext::gemm
