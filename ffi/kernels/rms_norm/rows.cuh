// LANES threads hold a row of PIECES pieces, and a block of THREADS takes several rows at a time.
#pragma once

#include "jax_ext/gemm/epilogue/piece.cuh"

using namespace jax_ext::gemm;

constexpr int kItems = CeilDiv(PIECES, LANES), kRows = THREADS / LANES;

struct Row {
  __device__ __forceinline__ int piece(int item) const {
    return threadIdx.x % LANES + item * LANES;
  }
  __device__ __forceinline__ bool has(int item) const { return exists && piece(item) < PIECES; }

  // Zeros, for a piece that does not exist.
  template <bool kOnce = true, typename Value>
  __device__ __forceinline__ Packed<Value> load(const Value* array, int item) const {
    return has(item) ? load_packed<kOnce>(array + (index * PIECES + piece(item)) * 8)
                     : Packed<Value>{};
  }

  template <typename Value>
  __device__ __forceinline__ void store(Value* array, int item, const Eight<float>& values) const {
    Piece{.is_inside = has(item)}.store(array + (index * PIECES + piece(item)) * 8, values);
  }

  int64_t index;
  bool exists;
};

__device__ __forceinline__ Row row_at(int64_t batch, int64_t rows) {
  const int64_t index = batch * kRows + threadIdx.x / LANES;
  return {index, index < rows};
}

template <typename Value>
__device__ __forceinline__ Eight<float> floats(const Packed<Value>& packed) {
  return widened(packed.unpacked());
}

// All threads call it. `turn` alternates, as a warp may be one call ahead of another.
__device__ __forceinline__ float2 along_row(float2 sums, int turn) {
#pragma unroll
  for (int distance = 1; distance < min(LANES, 32); distance *= 2) {
    sums.x += __shfl_xor_sync(~0u, sums.x, distance);
    sums.y += __shfl_xor_sync(~0u, sums.y, distance);
  }
  if constexpr (LANES > 32) {
    __shared__ float2 of_warps[2][THREADS / 32];
    if (threadIdx.x % 32 == 0) of_warps[turn][threadIdx.x / 32] = sums;
    __syncthreads();
    sums = {};
#pragma unroll
    for (int warp = 0; warp < LANES / 32; ++warp) {
      const float2 term = of_warps[turn][threadIdx.x / LANES * (LANES / 32) + warp];
      sums.x += term.x, sums.y += term.y;
    }
  }
  return sums;
}
