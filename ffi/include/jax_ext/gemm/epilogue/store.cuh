// Writes a result through shared memory and TMA. Each warp stores its own 16 rows, in chunks 128
// bytes wide, so warps never wait for each other.
#pragma once

#include "jax_ext/gemm/epilogue/staging.cuh"
#include "jax_ext/gemm/mainloop.cuh"

namespace jax_ext::gemm {

// Two chunks, so that one is filled while TMA reads the other.
struct alignas(1024) WarpStaging {
  unsigned char chunks[2][kWarpRows][128];
};

// The shared memory of a product that stores this way. `Control` is whatever else it keeps there.
template <typename Config, typename Control>
struct GemmStorage {
  __device__ __forceinline__ Pipeline<Config> pipeline() { return {stages, barriers}; }

  typename Pipeline<Config>::Stage stages[Config::kStages];
  WarpStaging staging[4 * Pipeline<Config>::kConsumers];
  typename Pipeline<Config>::Barriers barriers;
  Control control;
};

template <typename Out, int kTileN>
class WarpOutput {
 public:
  static constexpr int kChunkColumns = 128 / sizeof(Out);
  static constexpr int kChunks = (kTileN + kChunkColumns - 1) / kChunkColumns;

  __device__ explicit WarpOutput(WarpStaging& staging) : staging_(staging) {}

  __device__ __forceinline__ void take(const Accumulator<kTileN>& sum) { held_.take(sum); }

  // `chunk` must be known at compile time, or the words move to local memory. `row` and `column`
  // are those of the warp's first element in the tile.
  __device__ __forceinline__ void store_chunk(int chunk, const TensorMap& map, int batch, int row,
                                              int column) {
    const void* staged = stage_chunk(chunk);
    if (threadIdx.x % 32 == 0) {
      tma_store(map, staged, batch, row, column + first_column(chunk));
      tma_store_commit();
    }
  }

  // Stores every chunk of the warp's first `rows` rows.
  __device__ __forceinline__ void store_rows(const TensorMap& map, Matrix<Out> out, int row,
                                             int rows, int column) {
#pragma unroll
    for (int chunk = 0; chunk < kChunks; ++chunk) {
      store_warp_rows(stage_chunk(chunk), map, out, row, rows, column + first_column(chunk));
    }
  }

 private:
  // A last chunk that would be too narrow overlaps the one before.
  static constexpr int first_column(int chunk) {
    return chunk + 1 < kChunks ? chunk * kChunkColumns : kTileN - kChunkColumns;
  }

  __device__ __forceinline__ const void* stage_chunk(int chunk) {
    void* staged = staging_.chunks[turn_];
    turn_ ^= 1;
    if (threadIdx.x % 32 == 0) tma_store_wait_read<1>();
    __syncwarp();
    stage(held_.words + first_column(chunk) * held_.kWords / kTileN, shared_address(staged));
    fence_async_proxy();
    __syncwarp();
    return staged;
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
  Rounded<Out, kTileN> held_;
  int turn_ = 0;
};

}  // namespace jax_ext::gemm
