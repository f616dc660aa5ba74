// Writes the table from which a grouped product takes its tiles. All threads of a block call these.
#pragma once

#include "jax_ext/gemm/scheduler/groups.h"

namespace jax_ext::gemm {

struct Sums {
  unsigned through_mine, all;
};

// Adds up the block's values, none above `limit`, and stops at it.
__device__ inline Sums running_sum(unsigned value, unsigned limit = ~0u) {
  __shared__ unsigned of_warp[32];
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  auto within_warp = [&](unsigned sum) {
    for (int distance = 1; distance < 32; distance *= 2) {
      const unsigned earlier = __shfl_up_sync(~0u, sum, distance);
      if (lane >= distance) sum = min(sum + earlier, limit);
    }
    return sum;
  };
  const unsigned mine = within_warp(value);
  __syncthreads();
  if (lane == 31) of_warp[warp] = mine;
  __syncthreads();
  const unsigned warps = within_warp(lane < blockDim.x / 32 ? of_warp[lane] : 0);
  const unsigned before = __shfl_sync(~0u, warps, warp - 1);
  return {min(mine + (warp ? before : 0), limit), __shfl_sync(~0u, warps, 31)};
}

// `TableRequest` in jax_ext/_gemm/group_table.py fills and explains it.
struct TableRequest {
  // `size(group)` gives a group's rows, and the first one starts at row `start`.
  __device__ void write(int start, auto size) const {
    RowSpan* spans = table->spans();
    const StripSchedule schedule{tile_rows, 1, tiles_across, 1};
    int end = start, listed = 0, tiles = 0;
    for (int first = 0; first < held; first += blockDim.x) {
      const int group = first + threadIdx.x, own = group < held ? size(group) : 0;
      const Sums of_rows = running_sum(own);
      const int first_row = end + of_rows.through_mine - own;
      end += of_rows.all;
      if (tile_rows) {
        // Empty groups are left out, as a scheduler would have to read past them.
        const int count = schedule.count(own);
        const Sums of_spans = running_sum(own > 0), of_tiles = running_sum(count);
        const int tile = tiles + of_tiles.through_mine - count;
        if (own) spans[listed + of_spans.through_mine - 1] = {group, first_row, own, tile};
        listed += of_spans.all, tiles += of_tiles.all;
      } else if (const int place = first + place_by_length(own); group < held) {
        // An empty group's tiles load rows only to clear them, and TMA is slow outside the array.
        spans[place] = {group, own ? first_row : 0, own, place * tiles_across};
      }
    }
    if (!tile_rows) listed = held, tiles = held * tiles_across;
    if (tile_rows && clears) {
      for (int i = 0; i < 2; ++i) {
        const RowSpan span{kNoGroup, i * end, i ? rows - end : start, tiles};
        if (threadIdx.x == 0) spans[listed] = span;
        ++listed, tiles += schedule.count(span.rows);
      }
    }
    for (int i = listed + threadIdx.x; i < span_count; i += blockDim.x) {
      spans[i] = {kNoGroup, 0, kFinished, i == listed ? tiles : 0x7fffffff};
    }
    if (threadIdx.x == 0) table->claimed_tiles = 0;
  }

  // Long tiles must start first, or they would end last. The other groups keep their order, which
  // mixes those that wait for memory with those that wait for the tensor cores.
  __device__ int place_by_length(int length) const {
    __shared__ int lengths[1024];
    const bool is_long = length >= long_rows;
    const Sums long_ones = running_sum(is_long);
    const int turn = long_ones.through_mine - 1;
    if (is_long) lengths[turn] = length;
    __syncthreads();
    if (!is_long) return long_ones.all + threadIdx.x - long_ones.through_mine;
    int place = 0;
    for (int i = 0; i < long_ones.all; ++i) {
      place += lengths[i] > length || (lengths[i] == length && i < turn);
    }
    return place;
  }

  GroupTable* table;
  int span_count, rows, held, tiles_across, tile_rows, long_rows, clears;
};

}  // namespace jax_ext::gemm
