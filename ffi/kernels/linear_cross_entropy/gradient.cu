// Turns what logits.cu has stored into the logits' gradient, in place. A row that `is_left` gets
// only its label's, as the products will scale it.
#include "jax_ext/gemm/epilogue/piece.cuh"
#include "jax_ext/gemm/epilogue/scalars.h"
#include "stored.cuh"

using namespace jax_ext::gemm;

constexpr int kPartial = 64;

struct alignas(16) Slopes {
  float largest, factor, shift, at_label;
};

// `top` is the largest logit of its partial.
__device__ __forceinline__ float gradient_of(T stored, float top, const Slopes& slopes) {
  if constexpr (EXPONENTIALS) {
    return slopes.factor * (float(stored) * __expf(base_of(top) - slopes.largest));
  }
  const float distance = __builtin_bit_cast(__half, stored);
  const float gradient = slopes.factor * __expf(distance + (top - slopes.largest)) - slopes.shift;
  if constexpr (CAP == 0) return gradient;
  const float share = (distance + top) * (1 / CAP);
  return gradient * fmaxf(1 - share * share, 0);
}

extern "C" __global__ void __launch_bounds__(THREADS)
    jax_ext_logits_gradient(T* values, const float* largest, const int* labels,
                            const Slopes* of_rows, const bool* is_left, int rows, int words,
                            int last_corner, Divisor blocks_a_row) {
  constexpr int kColumns = PIECES * THREADS * 8;
  const int row = blocks_a_row.quotient(blockIdx.x);
  values += int64_t{row} * CeilDiv(words, 8) * 8;
  const Slopes slopes = of_rows[row];
  const int label = labels[row];
  if (EXPONENTIALS && is_left[row]) {
    if (threadIdx.x == 0 && label >= 0) values[label] = T(slopes.at_label);
    return;
  }

  int first = blocks_a_row.remainder(blockIdx.x) * kColumns + threadIdx.x * 8;
  do {
    Eight<T> stored[PIECES];
    float tops[PIECES];
#pragma unroll
    for (int piece = 0; piece < PIECES; ++piece) {
      const int column = first + piece * THREADS * 8, tile = column / TILE;
      if (column >= words) break;
      const int across = column - min(tile * TILE, last_corner);
      const int partial = tile * CeilDiv(TILE, kPartial) + across / kPartial;
      tops[piece] = largest[int64_t{partial} * rows + row];
      stored[piece] = *reinterpret_cast<const Eight<T>*>(values + column);
    }
#pragma unroll
    for (int piece = 0; piece < PIECES; ++piece) {
      const int column = first + piece * THREADS * 8;
      if (column >= words) break;
      Eight<float> gradients;
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const float gradient = gradient_of(stored[piece][i], tops[piece], slopes);
        gradients[i] = column + i == label ? slopes.at_label : column + i < words ? gradient : 0;
      }
      Piece{.is_inside = true}.store(values + column, gradients);
    }
  } while (EXPONENTIALS && (first += kColumns) < words);  // Then one block has the whole row.
}
