// Quantises a tile of 128 x 128, of which each of a block's first 256 threads has a patch of 8 x 8.
// A half warp has whole rows. jax_ext/_ops/fp8/reference.py gives the same bits.
#pragma once

#include "blocks.h"
#include "jax_ext/gemm/epilogue/piece.cuh"
#include "jax_ext/gemm/epilogue/scalars.h"
#include "jax_ext/gemm/pipeline.cuh"

namespace jax_ext::gemm {

constexpr int kPatch = 8, kPatchThreads = 256, kPatchWarps = kPatchThreads / 32;

struct Patch {
  // Of its corner, in the tile.
  static __device__ __forceinline__ int row() { return threadIdx.x / 16 * kPatch; }
  static __device__ __forceinline__ int column() { return threadIdx.x % 16 * kPatch; }

  Eight<float> rows[kPatch];
};

// A value for each of a patch's rows. Two lanes keep each, and the others get it from them.
template <typename T>
struct PerRow {
  // The row in the tile whose value this lane keeps.
  static __device__ __forceinline__ int row() { return threadIdx.x / 2; }

  __device__ __forceinline__ T operator[](int i) const { return __shfl_sync(~0u, own, 2 * i, 16); }

  T own;
};

// Reduces each row over the half warp. Every exchange halves the rows that a lane still has.
__device__ __forceinline__ PerRow<float> along_rows(Eight<float> rows, auto combine) {
#pragma unroll
  for (int count = kPatch / 2; count > 0; count /= 2) {
    const bool is_upper = threadIdx.x & 2 * count;
#pragma unroll
    for (int i = 0; i < count; ++i) {
      const float lower = rows[i], upper = rows[i + count];
      const float theirs = __shfl_xor_sync(~0u, is_upper ? lower : upper, 2 * count);
      rows[i] = combine(is_upper ? upper : lower, theirs);
    }
  }
  return {combine(rows[0], __shfl_xor_sync(~0u, rows[0], 1))};
}

__device__ __forceinline__ float larger(float a, float b) {
  return scalars::maximum(fabsf(a), fabsf(b));
}

__device__ __forceinline__ float largest_of(const Eight<float>& eight) {
  float largest = eight[0];
#pragma unroll
  for (int i = 1; i < kPatch; ++i) largest = larger(largest, eight[i]);
  return largest;
}

// Rounded up, so that its lowest `kZeros` bits are zero.
template <int kZeros>
__device__ __forceinline__ float scale_for(float largest) {
  const float scale = scalars::maximum(largest * (1.f / 448), 0x1p-126f);
  constexpr uint32_t kLow = (1u << kZeros) - 1;
  return scale == scale ? __uint_as_float((__float_as_uint(scale) + kLow) & ~kLow) : scale;
}

__device__ __forceinline__ uint2 to_e4m3(const Eight<float>& eight, float inverse) {
  uint32_t words[2];
#pragma unroll
  for (int i = 0; i < 2; ++i) {
    asm("{ .reg .b16 low, high;\n"
        "  cvt.rn.satfinite.e4m3x2.f32 low, %2, %1;\n"
        "  cvt.rn.satfinite.e4m3x2.f32 high, %4, %3;\n"
        "  mov.b32 %0, {low, high}; }"
        : "=r"(words[i])
        : "f"(eight[4 * i] * inverse), "f"(eight[4 * i + 1] * inverse),
          "f"(eight[4 * i + 2] * inverse), "f"(eight[4 * i + 3] * inverse));
  }
  return {words[0], words[1]};
}

__device__ __forceinline__ Eight<float> dequantized(const Packed<__nv_fp8_e4m3>& packed,
                                                    float scale) {
  Eight<float> eight;
#pragma unroll
  for (int i = 0; i < kPatch; i += 2) {
    const __nv_fp8x2_storage_t bits = packed.words[i / 4] >> i % 4 * 8;
    const float2 pair = __half22float2(__nv_cvt_fp8x2_to_halfraw2(bits, __NV_E4M3));
    eight[i] = pair.x * scale, eight[i + 1] = pair.y * scale;
  }
  return eight;
}

// A row-major array and its scales. Its rows are padded to 16 bytes.
struct ByRows {
  // `row` is negative for none. `column` is the tile's.
  __device__ __forceinline__ void store(int row, int column, uint2 bytes) const {
    store_if(has(row, column), at(row, column), bytes);
  }
  __device__ __forceinline__ Packed<__nv_fp8_e4m3> load(int row, int column) const {
    Packed<__nv_fp8_e4m3> x{};
    asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; @p ld.global.nc.v2.b32 {%0, %1}, [%3]; }"
                 : "+r"(x.words[0]), "+r"(x.words[1])
                 : "r"(int(has(row, column))), "l"(at(row, column)));
    return x;
  }
  __device__ __forceinline__ bool has(int row, int column) const {
    return row >= 0 && column + Patch::column() < stride;
  }
  __device__ __forceinline__ __nv_fp8_e4m3* at(int row, int column) const {
    return values + (column + Patch::column()) + int64_t{row} * stride;
  }
  __device__ __forceinline__ float& scale(int64_t row, int column) const {
    return scales[row * scales_stride + column / kBlock];
  }

  __nv_fp8_e4m3* values;
  float* scales;
  int stride, scales_stride;
};

// For each block of tokens, a row of 128 bytes for each feature, and a row of scales.
struct ByTokens {
  __nv_fp8_e4m3* values;
  __nv_bfloat16* scales;
  int features, scales_stride;
};

// All 256 threads call its functions together, but for `by_rows`, which takes a warp.
template <bool kPowerOfTwo>
class Quantizer {
 public:
  using Staging = WarpStaging[kPatchWarps];

  __device__ __forceinline__ void attach(Staging& staging) { staging_ = staging; }

  // In blocks of 1 x 128. `rows` says where each goes.
  static __device__ __forceinline__ void by_rows(const Patch& patch, const ByRows& to,
                                                 PerRow<int> rows, int column) {
    const float scale = scale_for<kZeros>(along_rows(largest_of_rows(patch), larger).own);
    if (rows.own >= 0 && threadIdx.x % 2 == 0) to.scale(rows.own, column) = scale;
    const PerRow<float> inverses{scalars::quick_inverse(scale)};
#pragma unroll
    for (int i = 0; i < kPatch; ++i) to.store(rows[i], column, to_e4m3(patch.rows[i], inverses[i]));
  }

  // In blocks of 128 x 1. Rows that are not the block's must be zero.
  __device__ __forceinline__ void by_tokens(const Patch& patch, const ByTokens& to, int block,
                                            int column) const {
    // Of a column's two lanes in a warp, each takes on four columns.
    const bool is_upper = lane() >= 16;
    float largest[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float lower = largest_of(column_of(patch, i)),
                  upper = largest_of(column_of(patch, 4 + i));
      largest[i] =
          larger(is_upper ? upper : lower, __shfl_xor_sync(~0u, is_upper ? lower : upper, 16));
    }
    across_warps(largest);

    Eight<float> inverses;
    uint32_t scales[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float scale = scale_for<kPowerOfTwo ? kZeros : 16>(largest[i]);
      const float own = scalars::quick_inverse(scale), theirs = __shfl_xor_sync(~0u, own, 16);
      inverses[i] = is_upper ? theirs : own, inverses[4 + i] = is_upper ? own : theirs;
      scales[i] = __float_as_uint(scale);
    }
    const int first = column + Patch::column() + 4 * is_upper;
    if (warp() == 0 && first < to.features) {
      *reinterpret_cast<uint2*>(to.scales + int64_t{block} * to.scales_stride + first) = {
          __byte_perm(scales[0], scales[1], 0x7632), __byte_perm(scales[2], scales[3], 0x7632)};
    }
    store_transposed(patch, inverses, to.values + (int64_t{block} * to.features + column) * kBlock,
                     kBlock, to.features - column, kBlock);
  }

  // Of the tile as one block. Only `store_transposed` frees the staging memory again.
  __device__ __forceinline__ float scale_of_tile(const Patch& patch) const {
    // As integers, magnitudes keep their order, and NaN is the largest.
    const uint32_t mine = __float_as_uint(largest_of(largest_of_rows(patch)));
    float largest[] = {__uint_as_float(__reduce_max_sync(~0u, mine))};
    across_warps(largest);
    return scale_for<kZeros>(largest[0]);
  }

  // Writes `bytes` of each of the tile's first `columns`. It must follow `across_warps`.
  __device__ __forceinline__ void store_transposed(const Patch& patch, const Eight<float>& inverses,
                                                   __nv_fp8_e4m3* to, int stride, int columns,
                                                   int bytes) const {
    // A warp's first chunk gets the 16 columns that it writes. They are swizzled in 8 bytes.
    const int across = threadIdx.x % 16, down = threadIdx.x / 16;
    auto* lines = staging_[across / 2].chunks[0] + across % 2 * kPatch;
#pragma unroll
    for (int i = 0; i < kPatch; ++i) {
      reinterpret_cast<uint2*>(lines[i])[down ^ across] = to_e4m3(column_of(patch, i), inverses[i]);
    }
    sync_consumers<kPatchThreads>(1);
#pragma unroll
    for (int four = 0; four < kWarpRows; four += 4) {
      const int line = four + lane() / 8, piece = lane() % 8, column = warp() * kWarpRows + line;
      const uint4 x =
          reinterpret_cast<const uint4*>(staging_[warp()].chunks[0][line])[piece ^ warp()];
      store_if(column < columns && 16 * piece < bytes, to + int64_t{column} * stride + 16 * piece,
               four < kPatch ? x : uint4{x.z, x.w, x.x, x.y});
    }
  }

 protected:
  static __device__ __forceinline__ int lane() { return threadIdx.x % 32; }
  static __device__ __forceinline__ int warp() { return threadIdx.x / 32; }

  WarpStaging* staging_;

 private:
  static constexpr int kZeros = kPowerOfTwo ? 23 : 0;

  static __device__ __forceinline__ Eight<float> largest_of_rows(const Patch& patch) {
    Eight<float> largest;
#pragma unroll
    for (int i = 0; i < kPatch; ++i) largest[i] = largest_of(patch.rows[i]);
    return largest;
  }

  static __device__ __forceinline__ Eight<float> column_of(const Patch& patch, int column) {
    Eight<float> eight;
#pragma unroll
    for (int i = 0; i < kPatch; ++i) eight[i] = patch.rows[i][column];
    return eight;
  }

  // Through the warps' second chunks. After its barrier no warp still reads its first.
  template <int kCount>
  __device__ __forceinline__ void across_warps(float (&largest)[kCount]) const {
    struct alignas(4 * kCount) Values {
      float at[kCount];
    };
    auto of_warp = [&](int warp) {
      return reinterpret_cast<Values*>(staging_[warp].chunks[1]) + lane();
    };
    __syncwarp();
    Values own;
#pragma unroll
    for (int i = 0; i < kCount; ++i) own.at[i] = largest[i];
    *of_warp(warp()) = own;
    sync_consumers<kPatchThreads>(1);
#pragma unroll
    for (int other = 0; other < kPatchWarps; ++other) {
      const Values theirs = *of_warp(other);
#pragma unroll
      for (int i = 0; i < kCount; ++i) largest[i] = larger(largest[i], theirs.at[i]);
    }
  }
};

}  // namespace jax_ext::gemm
