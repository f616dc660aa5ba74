// Hands out tiles whose number and length only the device knows. One warp of each cluster claims a
// tile and posts it to the cluster's producers. Each passes it to its consumers with the tile's
// first stage, so a tile takes at least one stage, and so does the end.
#pragma once

#include "groups.h"
#include "roles.cuh"

namespace jax_ext::gemm {

// Tiles of a GroupTable. They differ in length, so a cluster claims the next when it needs one.
template <typename Schedule>
struct ClaimedTiles {
  // A whole warp calls these, with indices that only grow.
  __device__ __forceinline__ int index_after(int, int clusters) const {
    int claimed = 0;
    if (threadIdx.x % 32 == 0) claimed = atomicAdd(&table->claimed_tiles, 1);
    return clusters + __shfl_sync(~0u, claimed, 0);
  }

  __device__ __forceinline__ Segment operator[](int index) {
    for (int passed = 32; passed == 32;) {
      const int mine = cursor + 1 + threadIdx.x % 32;
      passed = __popc(__ballot_sync(~0u, mine < segments && table->segments()[mine].tile <= index));
      cursor += passed;
    }
    const Segment segment = table->segments()[cursor];
    return segment.rows == kFinished ? segment : schedule.work(segment, index - segment.tile);
  }

  Schedule schedule;
  GroupTable* table;
  int segments, cursor = 0;
};

// Tiles of a dense product, dealt in turn. That needs no table.
struct DealtTiles : DenseSchedule {
  __device__ __forceinline__ int index_after(int index, int clusters) const {
    return index + clusters;
  }
};

// The tiles of a product that keeps its rows, grouped or dense.
struct Strips {
  template <bool kGrouped>
  __device__ __forceinline__ auto tiles(GroupTable* table) const {
    if constexpr (kGrouped) {
      return ClaimedTiles<StripSchedule>{schedule.strips, table, segments};
    } else {
      return DealtTiles{schedule};
    }
  }

  DenseSchedule schedule;
  int segments;
};

// Lives in shared memory.
template <typename Config>
class Dispatcher {
 public:
  __device__ void init() {
    posted_.init(1);
    wanted_.init(kBlocks);
  }

  // The body of the producer's warpgroup. `load(work)(producer, step)` loads one of a tile's
  // `steps_of(work)` steps, which may be none.
  template <typename Tiles, typename Steps, typename Load>
  __device__ __forceinline__ void assist(int warp, Ring<Config> ring, Tiles tiles, Steps steps_of,
                                         Load load) {
    if (warp == 1 && cluster_rank() == 0) post(tiles);
    if (warp == 0 && threadIdx.x % 32 == 0) produce(Producer<Config>(ring), steps_of, load);
  }

  // Waits for the next tile's first stage. If it has no steps, the caller leaves that stage.
  __device__ __forceinline__ Segment next(Consumer<Config>& consumer) const {
    const Segment work = of_stage_[consumer.await_stage()];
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
      const Segment work = tiles[index];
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
      if constexpr (kBlocks > 1) posted_.arrive_expecting(sizeof(Segment));
      posted_.wait(parity);
      const Segment work = mailbox_;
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

  Segment mailbox_, of_stage_[Config::kStages];
  Mbarrier posted_, wanted_;
};

}  // namespace jax_ext::gemm
