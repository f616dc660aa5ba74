// How the threads divide a flat range of a matrix's units.
#pragma once

#include "jax_ext/comm/packets.cuh"
#include "jax_ext/comm/team.cuh"

using jax_ext::detail::BasicTeam;

constexpr int kWarps = THREADS / 32;

// The units that a warp takes at a time, in items of 32. Where it can, a run lies within one row,
// which is then looked up once: otherwise the lookups take longer than the copies.
template <unsigned kAcross, int kMostItems = 8>
struct Run {
  static constexpr int kItems = [] {
    for (int items = kMostItems; 2 * items >= kMostItems; --items) {
      if (kAcross % (32 * items) == 0) return items;
    }
    return kMostItems;
  }();
  static constexpr unsigned kLength = 32 * kItems;
  static constexpr bool kIsInOneRow = kAcross % kLength == 0;

  static __device__ __forceinline__ unsigned count(unsigned units) {
    return (units + kLength - 1) / kLength;
  }

  __device__ __forceinline__ unsigned stop() const { return min(first + kLength, end); }

  // Of this thread's unit.
  __device__ __forceinline__ unsigned index(int item) const {
    return first + 32 * item + threadIdx.x % 32;
  }
  __device__ __forceinline__ bool has(int item) const { return kIsInOneRow || index(item) < end; }
  __device__ __forceinline__ unsigned row(int item) const {
    return (kIsInOneRow ? first : index(item)) / kAcross;
  }
  __device__ __forceinline__ unsigned column(int item) const {
    return index(item) - row(item) * kAcross;
  }

  // `of_row(row)` for each item, or `none`.
  template <typename Value>
  __device__ __forceinline__ void look_up(Value (&values)[kItems], auto of_row, Value none) const {
#pragma unroll
    for (int item = 0; item < kItems; ++item) {
      values[item] = kIsInOneRow && item ? values[0] : has(item) ? Value(of_row(row(item))) : none;
    }
  }

  unsigned first, end;
};

// Its bounds are those of rows, or lie whole runs after one.
struct Share {
  static __device__ __forceinline__ Share of_grid(unsigned end) {
    return {0, end, threadIdx.x / 32 * gridDim.x + blockIdx.x, gridDim.x * kWarps};
  }

  // Whole warps call `use(run)`.
  template <typename Run>
  __device__ __forceinline__ void for_each(auto use) const {
#pragma unroll 1
    for (unsigned at = begin + warp * Run::kLength; at < end; at += warps * Run::kLength) {
      use(Run{at, end});
    }
  }

  unsigned begin, end, warp, warps;
};

// Those of a block, in a kernel that gives each block whole tokens, at least one.
struct Tokens {
  __device__ __forceinline__ explicit Tokens(int all) : all(all) {
    const int most = (all + gridDim.x - 1) / gridDim.x;
    first = min(blockIdx.x * most, all), count = min(most, all - first);
  }

  int all, first, count;
};
