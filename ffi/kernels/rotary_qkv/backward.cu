// Turns the cotangents back and joins them. With norms, each warp also gives its own part of the
// weights' gradients.
#include "heads.cuh"

extern "C" __global__ void __launch_bounds__(THREADS, RESIDENT)
    jax_ext_rotary_qkv_gradient(const T* of_queries, const T* of_keys, const T* of_values,
                                const T* qkv, T* of_qkv, float* of_weights, const int* positions,
                                const float* frequencies, const float* weights, int64_t rows,
                                float eps) {
  Features parts[2];
  for (int64_t block = blockIdx.x; block * (THREADS / LANES) < rows * HEADS; block += gridDim.x) {
    const Head head(block, rows);
    const bool is_normed = NORMS && head.exists && head.kind != kValue;
    const int position = head.position(positions);
    const Loaded<T> cotangents = head.load(head.apart(of_queries, of_keys, of_values));
    const Loaded<T> given = is_normed ? head.load(head.fused(qkv)) : Loaded<T>{};
    Features g = cotangents;
    head.turn(g, position, frequencies, -1);
    if constexpr (NORMS) {
      Features x = given;
      const float scale = rsqrtf(mean_product(x, x) + eps);
      if (is_normed) {
        Features w = head.weights(weights);
#pragma unroll
        for (int i = 0; i < 16; ++i) {
          const float term = g[i] * (x[i] *= scale);
          parts[kQuery][i] += head.kind == kQuery ? term : 0;
          parts[kKey][i] += head.kind == kKey ? term : 0;
          g[i] *= w[i];
        }
      }
      const float along = mean_product(g, x);
      if (is_normed) {
#pragma unroll
        for (int i = 0; i < 16; ++i) g[i] = scale * (g[i] - x[i] * along);
      }
    }
    store(head.exists, head.fused(of_qkv), g);
  }
  if constexpr (NORMS) {
    const int64_t warp = int64_t{blockIdx.x} * (THREADS / 32) + threadIdx.x / 32;
#pragma unroll
    for (int kind = kQuery; kind <= kKey; ++kind) {
#pragma unroll
      for (int i = 0; i < 16; ++i) parts[kind][i] = over_lanes(parts[kind][i], LANES, 32);
      store(threadIdx.x % 32 < PIECES, of_weights + (2 * warp + kind) * kSize, parts[kind]);
    }
  }
}
