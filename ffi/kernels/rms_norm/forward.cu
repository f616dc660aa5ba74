// Adds a residual, if there is one, and normalises the rounded sums.
#include "rows.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
    jax_ext_rms_norm(const T* x, const Weight* weight, const Sum* residual, T* normed, Sum* sums,
                     int64_t rows, float inverse_width, float eps) {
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
    row.store(normed, item, values[item]);
  }
}
