// A chunk's logits. Each partial of a row gives its largest and its sum of exponentials.
#include "jax_ext/gemm.cuh"
#include "jax_ext/gemm/epilogue/scalars.h"
#include "stored.cuh"

using namespace jax_ext::gemm;
using Tiling = JAX_EXT_GEMM_CONFIG;

constexpr float kLog2E = 1.442695041f, kNone = -3e38f;  // Finite, so that it has differences.

__device__ __forceinline__ float capped(float logit) {
  if constexpr (CAP == 0) return logit;
  // The series keeps the digits of a small logit under a large cap.
  const float x = logit * (1 / CAP), square = x * x;
  const float near =
      logit * (1 + square * (-1.f / 3 + square * (2.f / 15 - square * (17.f / 315))));
  return square < 1.f / 32 ? near : CAP * (2 * scalars::logistic(x, 2) - 1);
}

struct Statistics {
  __device__ __forceinline__ int load(const Piece& piece) const { return labels[piece.row]; }

  __device__ __forceinline__ void operator()(const Piece& piece, int label) const {
    Eight<float> logits;
    float top = kNone, total = 0;
#pragma unroll
    for (int i = 0; i < kPieceColumns; ++i) {
      const bool exists = !IS_PADDED || piece.column + i < words;
      logits[i] = exists ? capped(piece.values[i]) : kNone;
      top = fmaxf(top, logits[i]), total += exists ? logits[i] : 0;
    }
    if (const unsigned at = label - piece.column; at < kPieceColumns && piece.is_inside) {
      float chosen = logits[0];
#pragma unroll
      for (int i = 1; i < kPieceColumns; ++i) chosen = at == i ? logits[i] : chosen;
      at_label[piece.row] = chosen;
    }
    top = piece.is_inside ? top : kNone;
#pragma unroll
    for (int lanes = 1; lanes < 8; lanes *= 2) top = fmaxf(top, __shfl_xor_sync(~0u, top, lanes));

    Eight<float> terms;
    float sum = 0;
#pragma unroll
    for (int i = 0; i < kPieceColumns; ++i) {
      sum += terms[i] = scalars::quick_exp2((logits[i] -= top) * kLog2E);
    }
    sum = partial_sum(piece, sum);
    if (SMOOTHS) total = partial_sum(piece, total);
    if (piece.stores_partial) {
      const int64_t at = int64_t{piece.partial} * rows + piece.row;
      largest[at] = top, exponentials[at] = sum;
      if (SMOOTHS) totals[at] = total;
    }
    const int columns = CeilDiv(words, kPieceColumns) * kPieceColumns;
    const int64_t place = int64_t{piece.row} * columns + piece.column;
    if constexpr (EXPONENTIALS) {
      const float factor = scalars::quick_exp2((top - base_of(top)) * kLog2E);
#pragma unroll
      for (float& term : terms.at) term *= factor;
      piece.store(static_cast<__nv_bfloat16*>(stored) + place, terms);
    } else if constexpr (KEEPS) {
      piece.store(static_cast<__half*>(stored) + place, logits);
    }
  }

  const int* labels;
  void* stored;
  float *largest, *exponentials, *at_label, *totals;
  int rows, words;
};

extern "C" __global__ void __launch_bounds__(Tiling::kThreads, 1)
    jax_ext_logits(const __grid_constant__ Dense<Tiling> product,
                   const __grid_constant__ Statistics statistics) {
  for_each_piece(product, statistics);
}
