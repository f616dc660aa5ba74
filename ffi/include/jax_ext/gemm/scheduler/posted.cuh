// Hands out tiles whose number and length only the device knows. One warp of each cluster claims a
// tile and posts it to the cluster's producers. Each passes it to its consumers with the tile's
// first stage, so a tile takes at least one stage, and so does the end.
#pragma once

#include "jax_ext/gemm/run.cuh"
#include "jax_ext/gemm/scheduler/groups.h"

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

// `tiles` is one of the two kinds above, and `product.work(span)` is this block's part of one of
// them.
template <typename Config, bool kHasEmpty, typename Tiles, typename Product>
class PostedScheduler : public SchedulerDefaults {
 public:
  using Ticket = RowSpan;
  static constexpr bool kHasEmptyTiles = kHasEmpty, kKnowsFirstTile = false;

  struct Control {
    RowSpan mailbox, of_stage[Config::kStages];
    Mbarrier posted, wanted;
  };

  __device__ __forceinline__ PostedScheduler(Tiles tiles, const Product& product)
      : tiles_(tiles), product_(product) {}

  __device__ __forceinline__ void attach(Control& control) { control_ = &control; }

  __device__ __forceinline__ void prepare() {
    control_->posted.init(1);
    control_->wanted.init(kBlocks * (1 + Config::kGatherWarps));
  }

  __device__ __forceinline__ RowSpan next(RowSpan, auto& role) { return first(role); }
  __device__ __forceinline__ bool is_tile(RowSpan span) const { return span.rows != kFinished; }
  __device__ __forceinline__ auto work(RowSpan span) const { return product_.work(span); }

  __device__ __forceinline__ void deal() {
    if (cluster_rank() > 0) return;
    const int lane = threadIdx.x % 32;
    int index = cluster_index<Config>();
    for (uint32_t parity = 0;; parity ^= 1) {
      const RowSpan span = tiles_[index];
      if constexpr (kBlocks > 1) {
        if (lane < kBlocks) {
          control_->posted.store_at(lane, cluster_address(&control_->mailbox, lane), span);
        }
      } else if (lane == 0) {
        control_->mailbox = span;
        control_->posted.arrive();
      }
      if (span.rows == kFinished) return;
      control_->wanted.wait(parity);
      // No lane may still wait for this phase when the next tile is posted.
      __syncwarp();
      index = tiles_.index_after(index, cluster_count<Config>());
    }
  }

  __device__ __forceinline__ RowSpan first(Producer<Config>& producer) {
    if constexpr (kBlocks > 1) control_->posted.arrive_expecting(sizeof(RowSpan));
    control_->posted.wait(parity_);
    parity_ ^= 1;
    const RowSpan span = control_->mailbox;
    control_->of_stage[producer.await_stage()] = span;
    return span;
  }

  // A warp that gathers reads each tile too. The next one is not posted before it has.
  __device__ __forceinline__ RowSpan follow() {
    control_->posted.wait(parity_);
    parity_ ^= 1;
    const RowSpan span = read_together(control_->mailbox);
    if (is_tile(span) && threadIdx.x % 32 == 0) ask_for_next();
    return span;
  }

  __device__ __forceinline__ void start_loading(Producer<Config>& producer, int steps) {
    if (steps <= kLeadSteps) ask_for_next();
    if (steps == 0) producer.skip_step();
  }

  __device__ __forceinline__ void loaded(int steps_left) {
    if (steps_left == kLeadSteps) ask_for_next();
  }

  __device__ __forceinline__ void finish_loading(Producer<Config>& producer) {
    producer.skip_step();
  }

  // Waits for the next tile's first stage.
  __device__ __forceinline__ RowSpan first(Consumer<Config>& consumer) const {
    return read_together(control_->of_stage[consumer.await_stage()]);
  }

  __device__ __forceinline__ void finish(Consumer<Config>& consumer) const {
    consumer.leave_stage();
  }

 private:
  static constexpr int kBlocks = Config::kClusterBlocks;
  // A claim this many steps before a tile's last load arrives in time. An earlier one could take
  // a tile that another cluster would have started sooner.
  static constexpr int kLeadSteps = 6;

  static __device__ __forceinline__ RowSpan read_together(const RowSpan& shared) {
    const RowSpan span = shared;
    // One lane releases it for all, and a shuffle does not order the others' reads.
    __syncwarp();
    // Uniform values stay out of vector registers.
    auto uniform = [](int value) { return __shfl_sync(~0u, value, 0); };
    return {uniform(span.group), uniform(span.first_row), uniform(span.rows), uniform(span.tile)};
  }

  __device__ __forceinline__ void ask_for_next() {
    if constexpr (kBlocks > 1) {
      control_->wanted.arrive_at(0);
    } else {
      control_->wanted.arrive();
    }
  }

  Tiles tiles_;
  const Product& product_;
  Control* control_;
  uint32_t parity_ = 0;
};

template <typename Config, bool kHasEmpty, typename Tiles, typename Product>
__device__ __forceinline__ auto posted(Tiles tiles, const Product& product) {
  return PostedScheduler<Config, kHasEmpty, Tiles, Product>(tiles, product);
}

}  // namespace jax_ext::gemm
