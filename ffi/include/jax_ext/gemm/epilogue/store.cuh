// Writes a result through shared memory and TMA. Each warp stores its own 16 rows, in chunks up to
// 128 bytes wide, so warps never wait for each other.
#pragma once

#include "jax_ext/gemm/epilogue/staging.cuh"
#include "jax_ext/gemm/run.cuh"

namespace jax_ext::gemm {

template <typename Config, typename Out>
class ChunkedStore : public EpilogueDefaults {
 public:
  using Staging = WarpStaging[4 * Config::kConsumers];

  __device__ __forceinline__ void attach(Staging& staging, auto&, int warp) {
    staging_ = &staging[warp], first_row_ = warp * kWarpRows;
  }
  __device__ __forceinline__ void drop() { held_ = {}; }
  __device__ __forceinline__ void finish() { finish_stores(); }

 protected:
  static constexpr int kTileN = Config::kTileN;
  static constexpr int kChunkBytes = kTileN * sizeof(Out) < 128 ? kTileN * sizeof(Out) : 128;
  static constexpr int kChunkColumns = kChunkBytes / sizeof(Out);
  static constexpr int kChunks = CeilDiv(kTileN, kChunkColumns);

  // A last chunk that would be too narrow overlaps the one before.
  static constexpr int first_column(int chunk) {
    return chunk + 1 < kChunks ? chunk * kChunkColumns : kTileN - kChunkColumns;
  }

  // `chunk` must be known at compile time, or the words move to local memory.
  __device__ __forceinline__ const void* stage_chunk(int chunk) {
    void* staged = staging_->chunks[turn_];
    turn_ ^= 1;
    if (elect_one()) tma_store_wait_read<1>();
    __syncwarp();
    stage(held_.words + first_column(chunk) * held_.kWords / kTileN, shared_address(staged));
    fence_async_proxy();
    __syncwarp();
    return staged;
  }

  Rounded<Out, kTileN> held_;
  int first_row_;  // This warp's, in the tile.

 private:
  static __device__ __forceinline__ void stage(const uint32_t* words, uint32_t base) {
    if constexpr (sizeof(Out) == 2) return stage_halves<kChunkBytes>(words, base);
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int i = 0; i < kChunkBytes / 32; ++i, words += 4) {
      const uint32_t upper =
          base + swizzled<kChunkBytes>(lane / 4, 2 * i + lane % 4 / 2) + lane % 2 * 8;
      asm volatile(
          "st.shared.v2.b32 [%0], {%1, %2};\n"
          "st.shared.v2.b32 [%0 + %5], {%3, %4};" ::"r"(upper),
          "r"(words[0]), "r"(words[1]), "r"(words[2]), "r"(words[3]), "n"(8 * kChunkBytes)
          : "memory");
    }
  }

  WarpStaging* staging_;
  int turn_ = 0;
};

// A stack of matrices in this GPU's memory. Take it as a `const __grid_constant__` parameter.
template <typename Config>
struct Result {
  TensorMap map;
  Stack<Config> stack;
};

// Stores whole tiles. A derived epilogue may choose each tile's place with `start_at`.
template <typename Config, typename Out>
class TileStore : public ChunkedStore<Config, Out> {
 public:
  // A 32-bit result has no room in registers beside the next tile.
  static constexpr int kSteps = sizeof(Out) == 2 ? TileStore::kChunks : 0;

  __device__ __forceinline__ explicit TileStore(const Result<Config>* result = nullptr)
      : result_(result) {}

  __device__ __forceinline__ void prepare() const { tma_prefetch(result_->map); }

  __device__ __forceinline__ void take(const Accumulator<Config::kTileN>& sum, const Work&) {
    this->held_.take(sum);
    if constexpr (kSteps == 0) flush();
  }

  __device__ __forceinline__ void start(const Work& work) {
    start_at(result_->map, result_->stack[work.batch], work);
  }

  __device__ __forceinline__ void step(int chunk) {
    const void* staged = this->stage_chunk(chunk);
    if (elect_one()) {
      outer_.apply([&](auto... outer) {
        tma_store(*map_, staged, outer..., row_, column_ + this->first_column(chunk));
      });
      tma_store_commit();
    }
  }

  __device__ __forceinline__ void flush() {
#pragma unroll
    for (int chunk = 0; chunk < this->kChunks; ++chunk) step(chunk);
  }

 protected:
  __device__ __forceinline__ void start_at(const TensorMap& map, Outer<Config::kOuter> outer,
                                           const Work& work) {
    map_ = &map, outer_ = outer, row_ = work.row + this->first_row_, column_ = work.column;
  }

 private:
  const Result<Config>* result_;
  const TensorMap* map_;
  Outer<Config::kOuter> outer_;
  int row_, column_;
};

// Stores a tile's rows up to the end of its strip, at once.
template <typename Config, typename Out>
class StripStore : public ChunkedStore<Config, Out> {
 public:
  static constexpr int kSteps = 0;

  __device__ __forceinline__ StripStore(const TensorMap& map, Matrix<Out> out)
      : map_(map), out_(out) {}

  __device__ __forceinline__ void prepare() const { tma_prefetch(map_); }

  __device__ __forceinline__ void take(const Accumulator<Config::kTileN>& sum, const Work& work) {
    this->held_.take(sum);
#pragma unroll
    for (int chunk = 0; chunk < this->kChunks; ++chunk) {
      store_warp_rows<StripStore::kChunkBytes>(
          this->stage_chunk(chunk), map_, out_, work.row + this->first_row_,
          work.rows - this->first_row_, work.column + this->first_column(chunk));
    }
  }

  __device__ __forceinline__ void clear(const Work& work) const {
    out_.template clear<128 * Config::kConsumers, Config::kTileN>(
        work.row, min(work.rows, Config::kTileM), work.column);
  }

 private:
  const TensorMap& map_;
  Matrix<Out> out_;
};

}  // namespace jax_ext::gemm
