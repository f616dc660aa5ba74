// Both gradients in one pass. Each set of LANES threads gives its own part of the weights'.
#include "rows.cuh"

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT)
    jax_ext_rms_norm_gradient(const Sum* sums, const Weight* weight, const T* of_normed,
                              const Sum* of_sums, Sum* gradient, float* of_weight, int64_t rows,
                              float inverse_width, float eps) {
  Eight<float> parts[kItems] = {};
  int turn = 0;
  for (int64_t batch = blockIdx.x; batch * kRows < rows; batch += gridDim.x, turn ^= 1) {
    const Row row = row_at(batch, rows);
    Packed<Sum> values[kItems], passed[kItems] = {};
    Packed<T> cotangents[kItems];
#pragma unroll
    for (int item = 0; item < kItems; ++item) {
      values[item] = row.load(sums, item), cotangents[item] = row.load(of_normed, item);
      if (ADDS) passed[item] = row.load(of_sums, item);
    }
    auto weights_of = [&](int item) { return floats(Row{0, true}.load<false>(weight, item)); };

    float2 totals = {};
#pragma unroll
    for (int item = 0; item < kItems; ++item) {
      const Eight<float> x = floats(values[item]), g = floats(cotangents[item]),
                         w = weights_of(item);
#pragma unroll
      for (int i = 0; i < 8; ++i) totals.x += x[i] * x[i], totals.y += x[i] * (g[i] * w[i]);
    }
    totals = along_row(totals, turn);
    const float scale = row.exists ? rsqrtf(totals.x * inverse_width + eps) : 0;
    const float along = totals.y * inverse_width * scale;

#pragma unroll
    for (int item = 0; item < kItems; ++item) {
      const Eight<float> x = floats(values[item]), g = floats(cotangents[item]),
                         w = weights_of(item);
      Eight<float> result = floats(passed[item]);
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        const float unit = x[i] * scale;
        result[i] += scale * (g[i] * w[i] - unit * along), parts[item][i] += g[i] * unit;
      }
      row.store(gradient, item, result);
    }
  }
#pragma unroll
  for (int item = 0; item < kItems; ++item) {
    row_at(blockIdx.x, int64_t{gridDim.x} * kRows).store(of_weight, item, parts[item]);
  }
}
