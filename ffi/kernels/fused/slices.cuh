// The slices of a ragged all-to-all. The constants come from jax_ext/_ops/fused/ragged_kernels.py.
#pragma once

#include "jax_ext/detail/shared.cuh"
#include "jax_ext/detail/team.cuh"

using jax_ext::detail::BasicTeam;

// The most that divides a row, up to 16 bytes. Positions and lengths count these.
struct alignas(UNIT_BYTES) Unit {
  Word words[UNIT_BYTES / sizeof(Word)];
};

constexpr int kWarps = THREADS / 32;

struct Slice {
  // The one that `lane` of the warp holds.
  __device__ __forceinline__ Slice of_lane(int lane) const {
    return {__shfl_sync(~0u, here, lane), __shfl_sync(~0u, there, lane),
            __shfl_sync(~0u, length, lane), __shfl_sync(~0u, peer, lane)};
  }

  int64_t here, there, length;
  int peer;
};

struct RaggedProblem {
  int slices, rows_here, rows_there, row_units;
};

struct Slices : RaggedProblem {
  // Cut to what lies within both arrays, as in jax_ext/_ops/fused/ragged_lax.py.
  __device__ __forceinline__ Slice operator[](int i) const {
    if (i >= slices) return {};
    const int64_t here = __ldg(offsets_here + i), there = __ldg(offsets_there + i);
    const int64_t rows = min(int64_t{__ldg(sizes + i)}, min(rows_here - here, rows_there - there));
    if (here < 0 || there < 0 || rows <= 0) return {};
    return {here * row_units, there * row_units, rows * row_units, i / (slices / RANKS)};
  }

  const int *offsets_here, *sizes, *offsets_there;
};

// Calls `use(lane)` for each lane on which `wanted` holds, in order.
template <typename Use>
__device__ __forceinline__ void for_lanes(bool wanted, Use use) {
  for (unsigned lanes = __ballot_sync(~0u, wanted); lanes; lanes &= lanes - 1)
    use(__ffs(lanes) - 1);
}
