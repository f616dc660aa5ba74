// Turns the distances that logits.cu has stored into the logits' gradient, in place.
#include "jax_ext/gemm/epilogue/piece.cuh"
#include "jax_ext/gemm/epilogue/scalars.h"

using namespace jax_ext::gemm;

constexpr int kPartial = 64;

struct alignas(16) Slopes {
  float largest, factor, shift, at_label;
};

extern "C" __global__ void __launch_bounds__(THREADS)
    jax_ext_logits_gradient(T* values, const float* largest, const int* labels,
                            const Slopes* of_rows, int rows, int words, int last_corner,
                            Divisor blocks_a_row) {
  const int row = blocks_a_row.quotient(blockIdx.x);
  const int first = (blocks_a_row.remainder(blockIdx.x) * PIECES * THREADS + threadIdx.x) * 8;
  values += int64_t{row} * CeilDiv(words, 8) * 8;

  Eight<__half> distances[PIECES];
  float tops[PIECES];
#pragma unroll
  for (int piece = 0; piece < PIECES; ++piece) {
    const int column = first + piece * THREADS * 8, tile = column / TILE;
    if (column >= words) break;
    const int across = column - min(tile * TILE, last_corner);
    const int partial = tile * CeilDiv(TILE, kPartial) + across / kPartial;
    tops[piece] = largest[int64_t{partial} * rows + row];
    distances[piece] = *reinterpret_cast<const Eight<__half>*>(values + column);
  }
  const Slopes slopes = of_rows[row];
  const int label = labels[row];
#pragma unroll
  for (int piece = 0; piece < PIECES; ++piece) {
    const int column = first + piece * THREADS * 8;
    if (column >= words) break;
    Eight<float> gradients;
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const float distance = distances[piece][i];
      float gradient = slopes.factor * __expf(distance + (tops[piece] - slopes.largest));
      gradient -= slopes.shift;
      if constexpr (CAP != 0) {
        const float share = (distance + tops[piece]) * (1 / CAP);
        gradient *= fmaxf(1 - share * share, 0);
      }
      gradients[i] = column + i == label ? slopes.at_label : column + i < words ? gradient : 0;
    }
    Piece{.is_inside = true}.store(values + column, gradients);
  }
}
