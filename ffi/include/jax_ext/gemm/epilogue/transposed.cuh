// Writes a tile that was computed transposed: each of two warpgroups holds 64 columns of the
// result, for up to kTileN rows. It passes through shared memory in chunks of 64 rows.
#pragma once

#include "jax_ext/gemm/as_constant.cuh"
#include "jax_ext/gemm/epilogue/piece.cuh"
#include "jax_ext/gemm/epilogue/staging.cuh"
#include "jax_ext/gemm/run.cuh"

namespace jax_ext::gemm {

// Each warpgroup fills two chunks in turn, so one barrier a chunk keeps writers and readers apart.
struct alignas(1024) TransposedStaging {
  unsigned char chunks[2][2][kPanelBytes];
};

// A warp's part of a 16-bit tile, which waits in registers until its chunks are staged.
template <typename Config, typename Out>
class HeldTile : public EpilogueDefaults {
 public:
  using Staging = TransposedStaging;
  // Each of the main loop's widths would have all the copies.
  static constexpr bool kUnrollsSteps = false;

  __device__ __forceinline__ void attach(Staging& staging, auto&, int warp) {
    staging_ = &staging, warp_ = warp;
  }
  template <int kRows>
  __device__ __forceinline__ void take(const Accumulator<kRows>& sum, const Work&) {
    held_.take(sum);
  }
  __device__ __forceinline__ void start(const Work& work) { work_ = work; }

 protected:
  static constexpr int kChunks = Config::kTileN / kPanel;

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
    return staging_->chunks[turn_][warpgroup];
  }

  TransposedStaging* staging_;
  Rounded<Out, Config::kTileN> held_{};
  Work work_{};
  int warp_, turn_ = 1;
};

// The second warpgroup's columns follow the first's.
template <typename Config, typename Out>
class TransposedStore : public HeldTile<Config, Out> {
 public:
  // A 32-bit result has no room in registers beside the next tile.
  static constexpr int kSteps = sizeof(Out) == 2 ? TransposedStore::kChunks : 0;

  __device__ __forceinline__ TransposedStore(const TensorMap& map, Matrix<Out> out)
      : map_(&map), out_(out) {}

  __device__ __forceinline__ void prepare() const { tma_prefetch(*map_); }

  template <int kRows>
  __device__ __forceinline__ void take(const Accumulator<kRows>& sum, const Work& work) {
    if constexpr (kSteps > 0) {
      this->held_.take(sum);
    } else {
      store_from_registers(sum, work);
    }
  }

  __device__ __forceinline__ void step(int chunk) {
    const Work& work = this->work_;
    if (chunk * kPanel >= work.rows) return;
    this->stage(chunk);
    fence_async_proxy();
    // After the barrier, a faster warp may overwrite the previous chunk.
    finish_stores();
    const int warpgroup = this->warp_ / 4, in_chunk = this->warp_ % 4 * kWarpRows;
    sync_consumers<128>(1 + warpgroup);
    const int first = chunk * kPanel + in_chunk;
    store_warp_rows(this->staged(warpgroup) + in_chunk * kRowBytes, *map_, out_, work.row + first,
                    work.rows - first, work.column + warpgroup * kPanel);
  }

  __device__ __forceinline__ void flush() {
#pragma unroll 1
    for (int i = 0; i < kSteps; ++i) step(i);
  }

  __device__ __forceinline__ void clear(const Work& work) const {
    out_.template clear<256, 2 * kPanel>(work.row, work.rows, work.column);
  }

  __device__ __forceinline__ void finish() { finish_stores(); }

 protected:
  // A derived epilogue may change them when a tile starts.
  const TensorMap* map_;
  Matrix<Out> out_;

 private:
  // Eight lanes fill a sector between them.
  template <int kRows>
  __device__ __forceinline__ void store_from_registers(const Accumulator<kRows>& sum,
                                                       const Work& work) const {
    const int column = work.column + threadIdx.x / 128 * kPanel + sum.row(0);
    Out* first = out_.at(work.row + sum.column(0), column);
#pragma unroll
    for (int i = 0; i < sum.kCount; ++i) {
      const int down = i / 4 * 8 + i % 2, across = i / 2 % 2 * 8;
      if (sum.column(0) + down < work.rows && column + across < out_.columns) {
        first[int64_t{down} * out_.columns + across] = sum.values[i];
      }
    }
    __syncwarp();
  }
};

// Calls `function(first, second, operands)` on the pieces of a pair of products, rounded to the
// operands' type. Each warpgroup holds one product.
//
// A chunk takes three steps: staging, and combining each half. The warpgroups take turns on the
// tensor cores, which would idle if they coincided in one step, or if that outlasted a turn.
template <typename Config, typename Function>
class PairedPieces : public HeldTile<Config, typename Config::In> {
 public:
  struct Control {
    Mbarrier both_staged;
  };
  static constexpr int kSteps = 3 * PairedPieces::kChunks;

  __device__ __forceinline__ explicit PairedPieces(const Function& function)
      : function_(function) {}

  __device__ __forceinline__ void attach(TransposedStaging& staging, Control& control, int warp) {
    PairedPieces::HeldTile::attach(staging, control, warp);
    both_staged_ = &control.both_staged;
  }
  __device__ __forceinline__ void prepare() { both_staged_->init(4 * Config::kConsumers); }

  __device__ __forceinline__ void step(int step) {
    const int chunk = step / 3, half = step % 3 - 1;
    if (chunk * kPanel >= this->work_.rows) return;
    if (half < 0) {
      this->stage(chunk);
      __syncwarp();
      if (threadIdx.x % 32 == 0) both_staged_->arrive();
      return;
    }
    both_staged_->wait(this->turn_);
    const int in_chunk = half * 32 + threadIdx.x / 8, across = threadIdx.x % 8;
    auto read = [&](int warpgroup) {
      Piece piece = piece_at(this->work_, chunk * kPanel + in_chunk, across * kPieceColumns);
      const uint4 words = staged_piece(this->staged(warpgroup), in_chunk, across);
      piece.values = widened(reinterpret_cast<const Eight<typename Config::In>&>(words));
      return piece;
    };
    const Piece first = read(0);
    function_(first, read(1), function_.load(first));
    __syncwarp();
  }

  __device__ __forceinline__ void flush() {
#pragma unroll 1
    for (int i = 0; i < kSteps; ++i) step(i);
  }

  __device__ __forceinline__ void clear(const Work& work) const {
    clear_pieces<256, kPanel>(work, function_);
  }

 private:
  const Function& function_;
  Mbarrier* both_staged_;
};

}  // namespace jax_ext::gemm
