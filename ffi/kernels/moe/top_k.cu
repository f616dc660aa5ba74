// The places of each row's K largest keys, in the order of lax.top_k, and a softmax over those keys.
// A warp takes a row.
#include <stdint.h>

// Unsigned numbers in the floats' total order. Zero is kept for a key that is no longer there.
__device__ unsigned ordered(float key) {
  const unsigned bits = __float_as_uint(key);
  return max(bits >> 31 ? ~bits : bits | 1u << 31, 1u);
}

__device__ float key_of(unsigned order) {
  return __uint_as_float(order >> 31 ? order ^ 1u << 31 : ~order);
}

extern "C" __global__ void jax_ext_top_k(const KEY* keys, int* places, float* shares, int rows) {
  constexpr int kOwn = (COLUMNS + 31) / 32, kKept = (K + 31) / 32;
  const int lane = threadIdx.x % 32;
  const int64_t row = blockIdx.x * (blockDim.x / 32) + threadIdx.x / 32;
  if (row >= rows) return;
  unsigned own[kOwn];
#pragma unroll
  for (int i = 0; i < kOwn; ++i) {
    own[i] = 32 * i + lane < COLUMNS ? ordered(keys[row * COLUMNS + 32 * i + lane]) : 0;
  }

  float largest, total = 0, share[kKept];
#pragma unroll
  for (int kept = 0; kept < kKept; ++kept) {
    int chosen;
#pragma unroll 1
    for (int turn = 0; turn < min(32, K - 32 * kept); ++turn) {
      unsigned best = 0, place = 0;
#pragma unroll
      for (int i = 0; i < kOwn; ++i) {
        if (own[i] > best) best = own[i], place = 32 * i + lane;
      }
      const unsigned of_row = __reduce_max_sync(~0u, best);
      place = __reduce_min_sync(~0u, best == of_row ? place : ~0u);
#pragma unroll
      for (int i = 0; i < kOwn; ++i) {
        if (32 * i + lane == place) own[i] = 0;
      }
      if (kept == 0 && turn == 0) largest = key_of(of_row);
      const float term = expf(key_of(of_row) - largest);
      total += term;
      if (turn == lane) chosen = place, share[kept] = term;
    }
    if (32 * kept + lane < K) places[row * K + 32 * kept + lane] = chosen;
  }
#pragma unroll
  for (int kept = 0; kept < kKept; ++kept) {
    if (32 * kept + lane < K) shares[row * K + 32 * kept + lane] = share[kept] / total;
  }
}
