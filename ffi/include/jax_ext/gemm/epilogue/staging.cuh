// Results on their way out, in shared memory: rows of 128 bytes, swizzled as TMA expects them.
#pragma once

#include "jax_ext/hopper.cuh"

namespace jax_ext::gemm {

constexpr int kWarpRows = 16;

// Where the swizzle of rows of `kBytes` puts a row's `piece`th 16 bytes.
template <int kBytes = 128>
__device__ __forceinline__ uint32_t swizzled(int row, int piece) {
  return row * kBytes + (piece ^ row % 8 / (128 / kBytes)) * 16;
}

template <int kBytes = 128>
__device__ __forceinline__ uint4 staged_piece(const void* rows, int row, int piece) {
  return *reinterpret_cast<const uint4*>(static_cast<const char*>(rows) +
                                         swizzled<kBytes>(row, piece));
}

// Two chunks, so that one is filled while the other is read.
struct alignas(1024) WarpStaging {
  unsigned char chunks[2][kWarpRows][128];
};

// A warp writes its rows of `kBytes`, from its threads' words of a 16-bit tile.
template <int kBytes>
__device__ __forceinline__ void stage_halves(const uint32_t* words, uint32_t rows) {
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int i = 0; i < kBytes / 32; ++i, words += 4) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                     rows + swizzled<kBytes>(lane % 16, 2 * i + lane / 16)),
                 "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3])
                 : "memory");
  }
}

template <typename Out>
__device__ __forceinline__ uint32_t round_pair(float low, float high) {
  uint32_t pair;
  if constexpr (detail::kSame<Out, __half>) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

// A thread's share of a tile in the output type. At 16 bits that fits beside the next tile's
// accumulator, so it can be stored while that tile is multiplied.
template <typename Out, int kN>
struct Rounded {
  static constexpr int kWords = Accumulator<kN>::kCount * sizeof(Out) / 4;

  // `sum` may be narrower.
  template <int kWidth>
  __device__ __forceinline__ void take(const Accumulator<kWidth>& sum) {
#pragma unroll
    for (int i = 0; i < Rounded<Out, kWidth>::kWords; ++i) {
      if constexpr (sizeof(Out) == 4) {
        words[i] = __float_as_uint(sum.values[i]);
      } else {
        words[i] = round_pair<Out>(sum.values[2 * i], sum.values[2 * i + 1]);
      }
    }
  }

  uint32_t words[kWords];
};

// A row-major result whose rows start on 16 bytes.
template <typename Out>
struct Matrix {
  static constexpr int kPiece = 16 / sizeof(Out);

  __device__ __forceinline__ Out* at(int row, int column) const {
    return data + int64_t{row} * columns + column;
  }

  __device__ __forceinline__ void store_piece(int row, int column, uint4 piece) const {
    if (column < columns) *reinterpret_cast<uint4*>(at(row, column)) = piece;
  }

  // `kThreads` threads, counted from the block's first, zero a rectangle.
  template <int kThreads, int kColumns>
  __device__ __forceinline__ void clear(int row, int rows, int column) const {
    constexpr int kAcross = kColumns / kPiece;
#pragma unroll 1
    for (int first = 0; first < rows; first += kThreads / kAcross) {
      const int i = first + threadIdx.x / kAcross;
      if (i < rows) store_piece(row + i, column + threadIdx.x % kAcross * kPiece, {});
    }
    __syncwarp();
  }

  Out* data;
  int columns;
};

// A warp stores the first `rows` of 16 staged rows; its elected lane commits one group of TMA
// stores. TMA cannot stop at a group's end, so the lanes copy a short piece themselves.
template <int kBytes = 128, typename Out>
__device__ __forceinline__ void store_warp_rows(const void* staged, const TensorMap& map,
                                                Matrix<Out> out, int row, int rows, int column) {
  const int lane = threadIdx.x % 32;
  if (rows >= kWarpRows) {
    if (elect_one()) tma_store(map, staged, row, column);
  } else {
    constexpr int kAcross = kBytes / 16;
#pragma unroll 1
    for (int first = 0; first < rows; first += 32 / kAcross) {
      const int i = first + lane / kAcross;
      const uint4 piece = staged_piece<kBytes>(staged, i, lane % kAcross);
      if (i < rows) out.store_piece(row + i, column + lane % kAcross * out.kPiece, piece);
    }
  }
  if (elect_one()) tma_store_commit();
  __syncwarp();
}

// Shared memory must outlive the stores that read it.
__device__ __forceinline__ void finish_stores() {
  if (elect_one()) tma_store_wait_read<0>();
}

}  // namespace jax_ext::gemm
