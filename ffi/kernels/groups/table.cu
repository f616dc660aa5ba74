// Turns group sizes into the table from which a grouped product takes its tiles. This is the only
// code that sees the caller's sizes, and it gives up unless they lie within the rows.
#include "jax_ext/gemm/scheduler/groups.h"
#include "jax_ext/sm90/fault.cuh"

using namespace jax_ext::gemm;

struct Problem {
  int rows, listed_groups, held_groups;
  int tile_rows, tiles_across;
  int long_rows;  // Of a contracted group that should start early.
};

struct Sums {
  unsigned through_mine, all;
};

// Adds up the block's values, none above `limit`, and stops at it.
__device__ Sums running_sum(unsigned value, unsigned limit) {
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

// Long tiles must start first, or they would end last. The other groups keep their order, which
// mixes those that wait for memory with those that wait for the tensor cores.
__device__ int place_by_length(int rows, const Problem& problem) {
  __shared__ int lengths[1024];
  const bool is_long = rows >= problem.long_rows;
  const Sums long_ones = running_sum(is_long, 1024);
  const int turn = long_ones.through_mine - 1;
  if (is_long) lengths[turn] = rows;
  __syncthreads();
  if (!is_long) return long_ones.all + threadIdx.x - long_ones.through_mine;
  int place = 0;
  for (int i = 0; i < long_ones.all; ++i) {
    place += lengths[i] > rows || (lengths[i] == rows && i < turn);
  }
  return place;
}

// All threads call it. Sums stop at `rows` + 1, so that none wraps.
__device__ void check_sizes(const int* sizes, const Problem& problem) {
  const unsigned too_many = problem.rows + 1;
  unsigned total = 0;
  for (int i = threadIdx.x; i < problem.listed_groups; i += blockDim.x) {
    total = min(total + min(unsigned(sizes[i]), too_many), too_many);
  }
  if (running_sum(total, too_many).all < too_many) return;
  jax_ext::detail::give_up(*jax_ext_fault_note, jax_ext_fault_note->fault,
                           jax_ext::detail::FaultMessage::kBadGroupSizes);
}

// One block, with a thread for each group that the weights hold.
extern "C" __global__ void __launch_bounds__(1024)
    jax_ext_group_table(const int* sizes, const int* offset, GroupTable* table,
                        const Problem problem) {
  const int group = threadIdx.x, groups = problem.held_groups;
  const unsigned limit = problem.rows;
  check_sizes(sizes, problem);
  auto size = [&](int listed) -> unsigned {
    const bool exists = 0 <= listed && listed < problem.listed_groups;
    return exists ? sizes[listed] : 0;
  };

  const int skipped = HAS_OFFSET ? min(max(*offset, -groups), problem.listed_groups) : 0;
  unsigned start = 0;
  if constexpr (HAS_OFFSET) {
    for (int i = threadIdx.x; i < skipped; i += blockDim.x) start += size(i);
    start = running_sum(start, limit).all;
  }
  // Each thread adds the size of the group before its own, to find where its own starts.
  const int rows = group < groups ? size(skipped + group) : 0;
  const unsigned before = group == 0 ? start : group < groups ? size(skipped + group - 1) : 0;
  const int first_row = running_sum(before, limit).through_mine;

  RowSpan* spans = table->spans();
  if (group == 0) table->claimed_tiles = 0;
  if constexpr (CONTRACTS_ROWS) {
    const int place = place_by_length(rows, problem);
    if (group >= groups) return;
    // An empty group's tiles load rows only to clear them, and TMA is slow outside the array.
    spans[place] = {group, rows ? first_row : 0, rows, place * problem.tiles_across};
    if (group == 0) spans[groups] = {kNoGroup, 0, kFinished, groups * problem.tiles_across};
  } else {
    const StripSchedule schedule{problem.tile_rows, 1, problem.tiles_across, 1};
    const int count = schedule.count(rows);
    int tiles = running_sum(count, ~0u).through_mine;
    if (group < groups) spans[group] = {group, first_row, rows, tiles - count};
    if (group != groups - 1) return;
    const int end = first_row + rows;
    spans[groups] = {kNoGroup, 0, int(start), tiles};
    tiles += schedule.count(start);
    spans[groups + 1] = {kNoGroup, end, problem.rows - end, tiles};
    tiles += schedule.count(problem.rows - end);
    spans[groups + 2] = {kNoGroup, 0, kFinished, tiles};
  }
}
