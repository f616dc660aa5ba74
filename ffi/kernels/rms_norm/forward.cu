// Adds a residual, if there is one, and normalises the rounded sums.
#include "rows.cuh"
#if QUANTIZES
#include "../fp8/patch.cuh"

// From the rounded values, for the bits that the quantiser would give. Half a warp has a block.
__device__ __forceinline__ void quantize(Eight<float> eight, const Row& row, int item, uint2* bytes,
                                         float* scales) {
#pragma unroll
  for (float& x : eight.at) x = T(x);
  float largest = largest_of(eight);
#pragma unroll
  for (int distance = 1; distance < 16; distance *= 2) {
    largest = larger(largest, __shfl_xor_sync(~0u, largest, distance));
  }
  const float scale = scale_for<POWER_OF_TWO ? 23 : 0>(largest);
  if (!row.has(item)) return;
  const int64_t at = row.index * PIECES + row.piece(item);
  bytes[at] = to_e4m3(eight, scalars::quick_inverse(scale));
  if (at % 16 == 0) scales[at / 16] = scale;
}
#endif

extern "C" __global__ void __launch_bounds__(THREADS)
    jax_ext_rms_norm(const T* x, const Weight* weight, const Sum* residual, T* normed, Sum* sums,
                     uint2* bytes, float* scales, int64_t rows, float inverse_width, float eps) {
  const Row row = row_at(blockIdx.x, rows);
  Packed<T> terms[kItems];
  Packed<Sum> others[kItems];
#pragma unroll
  for (int item = 0; item < kItems; ++item) {
    terms[item] = row.load(x, item);
    if (ADDS) others[item] = row.load(residual, item);
  }
  Eight<float> values[kItems];
  float squares = 0;
#pragma unroll
  for (int item = 0; item < kItems; ++item) {
    values[item] = floats(terms[item]);
    if constexpr (ADDS) {
      const Eight<float> other = floats(others[item]);
#pragma unroll
      for (int i = 0; i < 8; ++i) values[item][i] = float(Sum(values[item][i] + other[i]));
      row.store(sums, item, values[item]);
    }
#pragma unroll
    for (int i = 0; i < 8; ++i) squares += values[item][i] * values[item][i];
  }
  const float scale = rsqrtf(along_row({squares}, 0).x * inverse_width + eps);
#pragma unroll
  for (int item = 0; item < kItems; ++item) {
    const Eight<float> weights = floats(Row{0, true}.load<false>(weight, item));
#pragma unroll
    for (int i = 0; i < 8; ++i) values[item][i] = values[item][i] * scale * weights[i];
    if (!QUANTIZES || normed) row.store(normed, item, values[item]);
#if QUANTIZES
    quantize(values[item], row, item, bytes, scales);
#endif
  }
}
