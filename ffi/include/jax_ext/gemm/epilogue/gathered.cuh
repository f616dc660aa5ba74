// Calls a function on the pieces of a product of gathered rows, or of a pair of those, rounded to
// the operands' type. A step takes 4 of a warp's rows, and one panel of each product.
//
// Two panels wait in the warp's own shared memory and the others in registers, which leaves enough
// of those for the function.
#pragma once

#include "jax_ext/gemm/epilogue/piece.cuh"
#include "jax_ext/gemm/gathered.cuh"

namespace jax_ext::gemm {

// What such a function has unless it says otherwise. `index` is that of the piece's row.
struct FunctionDefaults {
  // A step ahead.
  __device__ __forceinline__ int load(const Piece&, int /*index*/) const { return 0; }
  // Two steps ahead, as a load from memory would outlast one.
  __device__ __forceinline__ void prefetch(const Piece&, int /*index*/) const {}
  // Only a table that `clears` has rows without a group.
  __device__ __forceinline__ void clear(const Piece&) const {}
};

// Whole warps call `function(pieces, index, operands)`, with a piece of each product and what
// `load` gave.
template <typename Config, typename Function>
class GatheredPieces : public EpilogueDefaults {
  static constexpr int kProducts = Config::kProducts, kPasses = kWarpRows / 4;
  static constexpr int kStagedWords = 32, kStagedSteps = 2 * kPasses / kProducts;

 public:
  using Staging = WarpStaging[4 * Config::kConsumers];
  static constexpr int kSteps = Config::kTileColumns / kPanel * kPasses;
  static constexpr bool kUnrollsSteps = false;

  __device__ __forceinline__ GatheredPieces(const int* indices, const Function& function)
      : indices_(indices), function_(function) {}

  __device__ __forceinline__ void attach(Staging& staging, Control&, int warp) {
    staging_ = &staging[warp], warp_ = warp;
  }

  // The warpgroups take turns, so that one keeps the tensor cores busy while the other is away.
  __device__ __forceinline__ int gap(int steps) const {
    return max(1, min((steps - 2) / (kSteps - 1), 4));
  }
  __device__ __forceinline__ int delay(int steps) const { return warp_ / 4 * gap(steps) / 2; }

  // Lane i of eight keeps the index of their row in pass i.
  __device__ __forceinline__ void start(const Work& work) {
    work_ = work, work_.row += warp_ * kWarpRows, work_.rows -= warp_ * kWarpRows;
    if (work_.rows > 0) index_ = __ldg(indices_ + piece(threadIdx.x % kPasses).row);
  }

  __device__ __forceinline__ void load_ahead() {
    if (work_.rows > 0) function_.prefetch(piece(0), index(0));
  }

  template <int kN>
  __device__ __forceinline__ void take(const Accumulator<kN>& sum, const Work&) {
    if constexpr (kN == Config::kTileN) {
      held_.take(sum);
      stage(held_.words);
    }
  }

  __device__ __forceinline__ void load_step(int step) {
    if (work_.rows <= 0) return;
    step_index_ = index(step);
    if (step + 1 < kSteps) function_.prefetch(piece(step + 1), index(step + 1));
    operands_ = function_.load(piece(step), step_index_);
  }

  __device__ __forceinline__ void step(int step) {
    if (work_.rows <= 0) return;
    if (kSteps > kStagedSteps && step == kStagedSteps) stage(held_.words + kStagedWords);
    Piece pieces[kProducts];
#pragma unroll
    for (int i = 0; i < kProducts; ++i) {
      const int panel = kProducts > 1 ? i : step / kPasses % 2, across = threadIdx.x % 8;
      const int at = Config::kInterleaves ? 2 * across + i : 8 * panel + across;
      const uint4 words = staged_piece(staging_->chunks[at / 8], down(step), at % 8);
      pieces[i] = piece(step);
      pieces[i].values = widened(reinterpret_cast<const Eight<typename Config::In>&>(words));
    }
    if constexpr (Config::kInterleaves) deinterleave(pieces[0].values, pieces[1].values);
    function_(pieces, step_index_, operands_);
    __syncwarp();
  }

  __device__ __forceinline__ void flush() {
#pragma unroll 1
    for (int i = 0; i < kSteps; ++i) load_step(i), step(i);
  }

  __device__ __forceinline__ void clear(const Work& work) const {
    clear_pieces<128 * Config::kConsumers, Config::kTileColumns>(work, function_);
  }

 private:
  static __device__ __forceinline__ int down(unsigned step) {
    return step % kPasses * 4 + threadIdx.x % 32 / 8;
  }

  __device__ __forceinline__ Piece piece(unsigned step) const {
    const int panel = step / kPasses;
    Piece piece = piece_at(work_, down(step), panel * kPanel + threadIdx.x % 8 * kPieceColumns);
    piece.partial = work_.tiles_to_its_left * (kSteps / kPasses) + panel;
    piece.stores_partial = threadIdx.x % 8 == 0 && down(step) < work_.rows;
    return piece;
  }

  __device__ __forceinline__ int index(unsigned step) const {
    return __shfl_sync(~0u, index_, step % kPasses, 8);
  }

  // All lanes have read what was there.
  __device__ __forceinline__ void stage(const uint32_t* words) {
#pragma unroll
    for (int i = 0; i < 2; ++i)
      stage_halves<128>(words + 16 * i, shared_address(staging_->chunks[i]));
    __syncwarp();
  }

  const int* indices_;
  const Function& function_;
  WarpStaging* staging_;
  int warp_, index_ = 0, step_index_ = 0;
  Work work_{};  // The warp's rows of it.
  Rounded<typename Config::In, Config::kTileN> held_{};
  decltype(static_cast<Function*>(nullptr)->load(Piece{}, 0)) operands_{};
};

// The body of a kernel.
template <typename Config, typename Function>
__device__ __forceinline__ void for_each_piece(const Gathered<Config>& product,
                                               const Function& function) {
  run(product, GatheredPieces<Config, Function>(product.x.indices, function));
}

}  // namespace jax_ext::gemm
