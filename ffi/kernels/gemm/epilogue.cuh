// Writes a result through shared memory and TMA. Each warp stores its own 16 rows, in chunks 128
// bytes wide, so warps never wait for each other.
#pragma once

#include "jax_ext/hopper.cuh"

namespace jax_ext::gemm {

constexpr int kWarpRows = 16;

// Two chunks, so that one is filled while TMA reads the other.
struct alignas(1024) WarpStaging {
  unsigned char chunks[2][kWarpRows][128];
};

// Holds a warp's rows in the output type. At 16 bits that fits beside the next tile's
// accumulator, so the chunks can be stored while that tile is multiplied.
template <typename Out, int kTileN>
class WarpOutput {
 public:
  static constexpr int kChunkColumns = 128 / sizeof(Out);
  static constexpr int kChunks = (kTileN + kChunkColumns - 1) / kChunkColumns;

  __device__ explicit WarpOutput(WarpStaging& staging) : staging_(staging) {}

  __device__ __forceinline__ void take(const Accumulator<kTileN>& sum) {
#pragma unroll
    for (int i = 0; i < kWords; ++i) {
      if constexpr (sizeof(Out) == 4) {
        words_[i] = __float_as_uint(sum.values[i]);
      } else {
        words_[i] = round_pair(sum.values[2 * i], sum.values[2 * i + 1]);
      }
    }
  }

  // `chunk` must be known at compile time, or the words move to local memory. `row` and `column`
  // are those of the warp's first element in the tile.
  __device__ __forceinline__ void store_chunk(int chunk, const TensorMap& map, int batch, int row,
                                              int column) {
    const bool leader = threadIdx.x % 32 == 0;
    // A last chunk that would be too narrow overlaps the one before.
    const int first = chunk + 1 < kChunks ? chunk * kChunkColumns : kTileN - kChunkColumns;
    void* staged = staging_.chunks[turn_];
    turn_ ^= 1;
    if (leader) tma_store_wait_read<1>();
    __syncwarp();
    stage(words_ + first * kWords / kTileN, shared_address(staged));
    fence_async_proxy();
    __syncwarp();
    if (leader) {
      tma_store(map, staged, batch, row, column + first);
      tma_store_commit();
    }
  }

  // Shared memory must outlive the stores that read it.
  __device__ __forceinline__ void finish() {
    if (threadIdx.x % 32 == 0) tma_store_wait_read<0>();
  }

 private:
  static constexpr int kWords = Accumulator<kTileN>::kCount * sizeof(Out) / 4;

  static __device__ __forceinline__ uint32_t round_pair(float low, float high) {
    uint32_t pair;
    if constexpr (detail::kSame<Out, __half>) {
      asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    } else {
      asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    }
    return pair;
  }

  // Where the 128-byte swizzle puts a row's `piece`th 16 bytes.
  static __device__ __forceinline__ uint32_t swizzled(int row, int piece) {
    return row * 128 + (piece ^ row % 8) * 16;
  }

  static __device__ __forceinline__ void stage(const uint32_t* words, uint32_t base) {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint32_t* four = words + 4 * i;
      if constexpr (sizeof(Out) == 2) {
        asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                         base + swizzled(lane % 16, 2 * i + lane / 16)),
                     "r"(four[0]), "r"(four[1]), "r"(four[2]), "r"(four[3])
                     : "memory");
      } else {
        const uint32_t upper = base + swizzled(lane / 4, 2 * i + lane % 4 / 2) + lane % 2 * 8;
        asm volatile(
            "st.shared.v2.b32 [%0], {%1, %2};\n"
            "st.shared.v2.b32 [%0 + 1024], {%3, %4};" ::"r"(upper),
            "r"(four[0]), "r"(four[1]), "r"(four[2]), "r"(four[3])
            : "memory");
      }
    }
  }

  WarpStaging& staging_;
  uint32_t words_[kWords];
  int turn_ = 0;
};

}  // namespace jax_ext::gemm
