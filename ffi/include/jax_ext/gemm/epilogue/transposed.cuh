// Writes a tile that was computed transposed: each of two warpgroups holds 64 columns of the
// result, for up to kTileRows rows. It passes through shared memory in chunks of 64 rows.
#pragma once

#include "jax_ext/gemm/epilogue/activation.cuh"
#include "jax_ext/gemm/epilogue/staging.cuh"
#include "jax_ext/gemm/roles.cuh"

namespace jax_ext::gemm {

// Each warpgroup fills two chunks in turn, so one barrier a chunk keeps writers and readers apart.
struct alignas(1024) TransposedStaging {
  unsigned char chunks[2][2][kPanelBytes];
};

// The part of a result that a tile covers.
struct Place {
  int row, rows, column;
};

// A warp's part of a 16-bit tile, which waits in registers until its chunks are staged.
template <typename Out, int kTileRows>
class HeldTile {
 public:
  static constexpr int kChunks = kTileRows / kPanel;

  template <int kRows>
  __device__ __forceinline__ void take(const Accumulator<kRows>& sum, Place place) {
    held_.take(sum);
    place_ = place;
  }

 protected:
  __device__ HeldTile(TransposedStaging& staging, int warp) : staging_(staging), warp_(warp) {}

  __device__ __forceinline__ void stage(int chunk) {
    const int lane = threadIdx.x % 32;
    turn_ ^= 1;
    const uint32_t first = shared_address(staged(warp_ / 4)) +
                           swizzled(lane / 16 * 8 + lane % 8, warp_ % 4 * 2 + lane / 8 % 2);
    as_constant<0, kChunks - 1>(chunk, [&](auto known) JAX_EXT_INLINE {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const uint32_t* four = held_.words + 16 * known.value + 4 * i;
        asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                         first + i * 16 * kRowBytes),
                     "r"(four[0]), "r"(four[1]), "r"(four[2]), "r"(four[3])
                     : "memory");
      }
    });
  }

  // The latest chunk of a warpgroup.
  __device__ __forceinline__ const unsigned char* staged(int warpgroup) const {
    return staging_.chunks[turn_][warpgroup];
  }

  TransposedStaging& staging_;
  Rounded<Out, kTileRows> held_{};
  Place place_{};
  int warp_, turn_ = 1;
};

// The second warpgroup's columns follow the first's. Steps 0 to kEpilogueSteps - 1 store the tile.
template <typename Out, int kTileRows>
class PlainOutput : public HeldTile<Out, kTileRows> {
 public:
  static constexpr int kEpilogueSteps = HeldTile<Out, kTileRows>::kChunks;

  __device__ PlainOutput(TransposedStaging& staging, int warp, const TensorMap& map,
                         Matrix<Out> out)
      : HeldTile<Out, kTileRows>(staging, warp), map_(map), out_(out) {}

  __device__ __forceinline__ void run_step(int chunk) {
    const Place place = this->place_;
    if (chunk * kPanel >= place.rows) return;
    this->stage(chunk);
    fence_async_proxy();
    // After the barrier, a faster warp may overwrite the previous chunk.
    finish_stores();
    const int warpgroup = this->warp_ / 4, in_chunk = this->warp_ % 4 * kWarpRows;
    sync_consumers<128>(1 + warpgroup);
    const int first = chunk * kPanel + in_chunk;
    store_warp_rows(this->staged(warpgroup) + in_chunk * kRowBytes, map_, out_, place.row + first,
                    place.rows - first, place.column + warpgroup * kPanel);
  }

 private:
  const TensorMap& map_;
  Matrix<Out> out_;
};

// The warpgroups hold the same columns, of the gate and of the value that it scales.
//
// A chunk takes three steps: staging, and combining each half. The warpgroups take turns on the
// tensor cores, which would idle if they coincided in one step, or if that outlasted a turn.
template <typename Out, int kTileRows, Activation kActivation, bool kKeepFactors>
class GatedOutput : public HeldTile<Out, kTileRows> {
 public:
  static constexpr int kEpilogueSteps = 3 * HeldTile<Out, kTileRows>::kChunks;

  // `both_staged` counts the eight warps.
  __device__ GatedOutput(TransposedStaging& staging, int warp, Mbarrier& both_staged,
                         Matrix<Out> out, Matrix<Out> gates, Matrix<Out> ups)
      : HeldTile<Out, kTileRows>(staging, warp),
        both_staged_(both_staged),
        out_(out),
        gates_(gates),
        ups_(ups) {}

  __device__ __forceinline__ void run_step(int step) {
    const int chunk = step / 3, half = step % 3 - 1;
    const Place place = this->place_;
    if (chunk * kPanel >= place.rows) return;
    if (half < 0) {
      this->stage(chunk);
      __syncwarp();
      if (threadIdx.x % 32 == 0) both_staged_.arrive();
      return;
    }
    both_staged_.wait(this->turn_);
    const int in_chunk = half * 32 + threadIdx.x / 8, piece = threadIdx.x % 8;
    const uint4 gate = staged_piece(this->staged(0), in_chunk, piece);
    const uint4 up = staged_piece(this->staged(1), in_chunk, piece);
    const uint4 result = gated<kActivation, Out>(gate, up);
    if (const int in_tile = chunk * kPanel + in_chunk; in_tile < place.rows) {
      const int row = place.row + in_tile, column = place.column + piece * out_.kPiece;
      out_.store_piece(row, column, result);
      if constexpr (kKeepFactors) {
        gates_.store_piece(row, column, gate);
        ups_.store_piece(row, column, up);
      }
    }
    __syncwarp();
  }

 private:
  Mbarrier& both_staged_;
  Matrix<Out> out_, gates_, ups_;
};

// A 32-bit result goes straight from the accumulator: eight lanes fill a sector between them.
template <int kRows>
__device__ __forceinline__ void store_transposed(const Accumulator<kRows>& sum, Place place,
                                                 Matrix<float> out) {
  const int column = place.column + threadIdx.x / 128 * kPanel + sum.row(0);
  float* first = out.at(place.row + sum.column(0), column);
#pragma unroll
  for (int i = 0; i < sum.kCount; ++i) {
    const int down = i / 4 * 8 + i % 2, across = i / 2 % 2 * 8;
    if (sum.column(0) + down < place.rows && column + across < out.columns) {
      first[int64_t{down} * out.columns + across] = sum.values[i];
    }
  }
  __syncwarp();
}

}  // namespace jax_ext::gemm
