// Adds up each token's K rows, in float32 and in the order of its choices. A thread takes PIECES
// runs of 8 columns.
#include "jax_ext/gemm/epilogue/piece.cuh"

using namespace jax_ext::gemm;

// `weights` may be null, and so may `biases`, which have a row for each expert.
extern "C" __global__ void __launch_bounds__(256)
    jax_ext_unsort(const T* rows, const int* row_of_choice, const float* weights, const T* biases,
                   const int* experts, T* out, int tokens, unsigned row_count) {
  constexpr int kApart = COLUMNS / PIECES, kAcross = kApart / kPieceColumns;
  constexpr int kAhead = K * PIECES < 12 ? K : 8 / PIECES;
  const int64_t index = int64_t{blockIdx.x} * blockDim.x + threadIdx.x, token = index / kAcross;
  const int column = index % kAcross * kPieceColumns;
  if (token >= tokens) return;

  Eight<float> sums[PIECES] = {};
  bool is_written = !HAS_GAPS;
#pragma unroll 1
  for (int first = 0; first < K; first += kAhead) {
    const int64_t choice = token * K + first;
    unsigned row[kAhead];
    float weight[kAhead];
    Packed<T> loaded[kAhead * PIECES];
#pragma unroll
    for (int i = 0; i < kAhead; ++i) {
      const bool exists = K % kAhead == 0 || first + i < K;
      row[i] = exists ? __ldg(row_of_choice + choice + i) : -1;
      weight[i] = exists && HAS_WEIGHTS ? __ldg(weights + choice + i) : 1;
    }
    auto in_row = [&](const T* array, int64_t row, int at) {
      return array + row * COLUMNS + column + at % PIECES * kApart;
    };
#pragma unroll
    for (int at = 0; at < kAhead * PIECES; ++at) {
      const int i = at / PIECES;
      if (row[i] < row_count) loaded[at] = load_packed<true>(in_row(rows, row[i], at));
    }
#pragma unroll
    for (int at = 0; at < kAhead * PIECES; ++at) {
      const int i = at / PIECES;
      if (row[i] >= row_count) continue;
      is_written = true;
      Eight<float> values = widened(loaded[at].unpacked());
      if constexpr (HAS_BIASES) {
        const Eight<T> bias = load_eight(in_row(biases, experts[choice + i], at));
#pragma unroll
        for (int j = 0; j < kPieceColumns; ++j) values[j] += float(bias[j]);
      }
#pragma unroll
      for (int j = 0; j < kPieceColumns; ++j) sums[at % PIECES][j] += weight[i] * values[j];
    }
  }
#pragma unroll
  for (int piece = 0; piece < PIECES; ++piece) {
    Piece{.is_inside = is_written}.store(out + token * COLUMNS + column + piece * kApart,
                                         sums[piece]);
  }
}
