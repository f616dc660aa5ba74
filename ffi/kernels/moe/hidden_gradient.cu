// The cotangent of the experts' hidden values, from gathered rows of the result's, and all that
// follows from it and the pre-activations. jax_ext/_ops/moe/launch.py defines
// `apply(gate, up, d_hidden, hidden&, d_gate&, d_up&)` before this.
//
// The product lacks the router's weight. Its dot product with the hidden values is then that
// weight's gradient, which needs no result of an expert.
#include "jax_ext/gemm/epilogue/transposed.cuh"
#include "jax_ext/gemm/transposed.cuh"

using namespace jax_ext;
using namespace jax_ext::gemm;
using Tiling = JAX_EXT_TRANSPOSED_GEMM_CONFIG;
using T = Tiling::In;

struct Arrays {
  // By slot.
  const T *gate, *up;
  const float* weights;
  float* d_weights;  // In `partials` parts, one for each warpgroup across.
  // By row.
  const int* slot_of_row;
  T* weighted_hidden;
  T* d_pair;  // Of the gate and up, side by side or interleaved.
  int columns, partials;
};

// A step takes 16 rows of each warpgroup's 64 columns. The first two chunks wait in shared memory,
// which leaves registers for the arithmetic.
class HiddenGradient : public EpilogueDefaults {
  static constexpr int kChunks = Tiling::kTileN / kPanel, kStagedSteps = 8, kAhead = X_AHEAD;

 public:
  using Staging = TransposedStaging;
  static constexpr int kSteps = 4 * kChunks;
  static constexpr bool kUnrollsSteps = false;

  __device__ __forceinline__ explicit HiddenGradient(const Arrays& arrays) : arrays_(arrays) {}

  __device__ __forceinline__ void attach(Staging& staging, Control&, int warp) {
    staging_ = &staging, warp_ = warp;
  }

  __device__ __forceinline__ int gap(int steps) const {
    return max(1, min((steps - 2) / (kSteps - 1), X_GAP));
  }
  __device__ __forceinline__ int delay(int steps) const { return warp_ / 4 * gap(steps) / 2; }

  // Lane 8 * i + j keeps the slots of the warp's row i in steps j and 8 + j.
  __device__ __forceinline__ void start(const Work& work) {
    work_ = work;
#pragma unroll
    for (int i = 0; i < CeilDiv(kSteps, 8); ++i) {
      slots_[i] = __ldg(arrays_.slot_of_row + piece(8 * i + threadIdx.x % 8).row);
    }
  }

  __device__ __forceinline__ void load_ahead() {
    load(0);
#pragma unroll 1
    for (int step = 1; step < kAhead; ++step) prefetch_step(step);
  }

  template <int kRows>
  __device__ __forceinline__ void take(const Accumulator<kRows>& sum, const Work&) {
    Rounded<T, Tiling::kTileN> all{};
    all.take(sum);
    stage(all.words, CeilDiv(kRows, kPanel));
#pragma unroll
    for (int i = 32; i < 16 * kChunks; ++i) held_[i - 32] = all.words[i];
  }

  __device__ __forceinline__ void step(int step) {
    if (16 * step >= work_.rows) return;
    if (kChunks > 2 && step == kStagedSteps) stage(held_, 2);
    if (step % kStagedSteps == 0) sync_consumers<128>(1 + warp_ / 4);
    const uint4 words = staged_piece(staging_->chunks[step / 4 % 2][warp_ / 4],
                                     step % 4 * 16 + threadIdx.x % 128 / 8, threadIdx.x % 8);
    differentiate(piece(step), slot(step), reinterpret_cast<const Eight<T>&>(words));
    load(min(step + 1, kSteps - 1));
    if (kAhead > 1 && step + kAhead < kSteps) prefetch_step(step + kAhead);
  }

  __device__ __forceinline__ void flush() {
#pragma unroll 1
    for (int i = 0; i < kSteps; ++i) step(i);
  }

  // The table has no rows without a group.
  __device__ __forceinline__ void clear(const Work&) const {}

 private:
  __device__ __forceinline__ Piece piece(int step) const {
    const int down = 16 * step + threadIdx.x % 128 / 8;
    Piece piece = piece_at(work_, down, warp_ / 4 * kPanel + threadIdx.x % 8 * kPieceColumns);
    piece.partial = 2 * work_.tiles_to_its_left + warp_ / 4;
    piece.stores_partial = threadIdx.x % 8 == 0 && down < work_.rows;
    return piece;
  }

  __device__ __forceinline__ int slot(int step) const {
    return __shfl_sync(~0u, kSteps > 8 && step >= 8 ? slots_[1] : slots_[0], step % 8, 8);
  }

  __device__ __forceinline__ void stage(const uint32_t* words, int chunks) {
    sync_consumers<128>(1 + warp_ / 4);  // All have read what was there.
#pragma unroll
    for (int i = 0; i < chunks && i < 2; ++i) {
      stage_transposed(words + 16 * i, staging_->chunks[i][warp_ / 4], warp_);
    }
  }

  __device__ __forceinline__ void load(int step) {
    const int64_t own = slot(step), at = own * arrays_.columns + piece(step).column;
    gate_ = load_packed<true>(arrays_.gate + at), up_ = load_packed<true>(arrays_.up + at);
    weight_ = __ldg(arrays_.weights + own);
  }

  // A load from memory would outlast a step.
  __device__ __forceinline__ void prefetch_step(int step) const {
    const T* array = threadIdx.x % 2 ? arrays_.gate : arrays_.up;
    asm volatile("prefetch.global.L2 [%0];" ::"l"(array + int64_t{slot(step)} * arrays_.columns +
                                                   piece(step).column));
  }

  __device__ __forceinline__ void differentiate(const Piece& piece, int slot,
                                                const Eight<T>& product) const {
    const Eight<T> gate = gate_.unpacked(), up = up_.unpacked();
    Eight<float> hidden, d_gate, d_up;
    float dot = 0;
#pragma unroll
    for (int i = 0; i < kPieceColumns; ++i) {
      const float unweighted = product[i];
      apply(gate[i], up[i], weight_ * unweighted, hidden[i], d_gate[i], d_up[i]);
      dot += unweighted * hidden[i];
      hidden[i] *= weight_;
    }
    const int64_t first = int64_t{piece.row} * arrays_.columns;
    piece.store(arrays_.weighted_hidden + first + piece.column, hidden);
    T* pair = arrays_.d_pair + 2 * first + piece.column * (1 + INTERLEAVED);
    if constexpr (INTERLEAVED) interleave(d_gate, d_up);
    piece.store(pair, d_gate);
    piece.store(pair + (INTERLEAVED ? kPieceColumns : arrays_.columns), d_up);

    dot = partial_sum(piece, dot);
    if (piece.stores_partial) {
      arrays_.d_weights[int64_t{slot} * arrays_.partials + piece.partial] = dot;
    }
    __syncwarp();
  }

  const Arrays& arrays_;
  Staging* staging_;
  int warp_;
  Work work_{};
  int slots_[2] = {};
  uint32_t held_[32] = {};
  // Loaded a step ahead.
  Packed<T> gate_{}, up_{};
  float weight_ = 0;
};

extern "C" __global__ void __launch_bounds__(Tiling::kThreads, 1)
    jax_ext_experts_hidden_gradient(const __grid_constant__ Transposed<Tiling> product,
                                    const __grid_constant__ Arrays arrays) {
  run(product, HiddenGradient(arrays));
}
