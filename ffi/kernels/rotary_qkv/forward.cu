// Moves each head to its own array. Queries and keys may be normalised, and then turn.
#include "heads.cuh"

extern "C" __global__ void __launch_bounds__(THREADS)
    jax_ext_rotary_qkv(const T* qkv, T* queries, T* keys, T* values, const int* positions,
                       const float* frequencies, const float* weights, int64_t rows, float eps) {
  const Head head(blockIdx.x, rows);
  const int position = head.position(positions);
  Features x = head.load(head.fused(qkv));
  if constexpr (NORMS) {
    const float scale = rsqrtf(mean_product(x, x) + eps);
    if (head.kind != kValue) {
      Features w = head.weights(weights);
#pragma unroll
      for (int i = 0; i < 16; ++i) x[i] = x[i] * scale * w[i];
    }
  }
  head.turn(x, position, frequencies, 1);
  store(head.exists, head.apart(queries, keys, values), x);
}
