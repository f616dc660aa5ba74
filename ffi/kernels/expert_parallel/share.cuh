// How the threads divide a flat range of a matrix's units.
#pragma once

#include "jax_ext/comm/packets.cuh"
#include "jax_ext/comm/team.cuh"

using jax_ext::detail::BasicTeam;

constexpr int kWarps = THREADS / 32;

// A warp takes `kItems` neighbouring runs of 32 units at a time.
struct Share {
  static __device__ __forceinline__ Share of_grid(unsigned end) {
    return {0, end, threadIdx.x / 32 * gridDim.x + blockIdx.x, gridDim.x * kWarps};
  }
  static __device__ __forceinline__ Share of_block(unsigned begin, unsigned end) {
    return {begin, end, threadIdx.x / 32, kWarps};
  }

  // Whole warps call `use(first)`. A thread's units are `first + 32 * item`, if below `end`.
  template <int kItems>
  __device__ __forceinline__ void for_each(auto use) const {
#pragma unroll 1
    for (unsigned at = begin + warp * 32 * kItems; at < end; at += warps * 32 * kItems) {
      use(at + threadIdx.x % 32);
    }
  }

  unsigned begin, end, warp, warps;
};

// Those of a block, in a kernel that gives each block whole tokens.
struct Tokens {
  __device__ __forceinline__ explicit Tokens(int all) : all(all) {
    const int most = (all + gridDim.x - 1) / gridDim.x;
    first = min(blockIdx.x * most, all), count = min(most, all - first);
  }

  int all, first, count;
};
