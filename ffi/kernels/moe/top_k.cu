// The places of each row's K largest keys, in the order of lax.top_k, and a softmax over those
// keys. A warp takes a row.
#include <stdint.h>

// A 16-bit key leaves room for its place, so that one comparison settles a tie too.
constexpr unsigned kPlaceBits = sizeof(KEY) == 2 ? 4095 : 0;

// Unsigned numbers in the floats' total order. Zero is kept for a key that is no longer there.
__device__ unsigned ordered(float key, unsigned place) {
  const unsigned bits = __float_as_uint(key), order = bits >> 31 ? ~bits : bits | 1u << 31;
  return max(order & ~kPlaceBits | ~place & kPlaceBits, 1u);
}

__device__ float key_of(unsigned order) {
  return __uint_as_float((order >> 31 ? order ^ 1u << 31 : ~order) & ~kPlaceBits);
}

extern "C" __global__ void jax_ext_top_k(const KEY* keys, int* places, float* shares, int rows) {
  constexpr int kOwn = (COLUMNS + 31) / 32, kKept = (K + 31) / 32;
  const int lane = threadIdx.x % 32;
  const int64_t row = blockIdx.x * (blockDim.x / 32) + threadIdx.x / 32;
  if (row >= rows) return;
  unsigned own[kOwn];
#pragma unroll
  for (int i = 0; i < kOwn; ++i) {
    const int place = 32 * i + lane;
    own[i] = place < COLUMNS ? ordered(keys[row * COLUMNS + place], place) : 0;
  }

  float largest, total = 0, terms[kKept];
#pragma unroll
  for (int kept = 0; kept < kKept; ++kept) {
    unsigned chosen = 0, chosen_place = 0;  // In the turn of this lane.
#pragma unroll 1
    for (int turn = 0; turn < min(32, K - 32 * kept); ++turn) {
      unsigned best = 0, place = 0;
#pragma unroll
      for (int i = 0; i < kOwn; ++i) {
        if (own[i] > best) best = own[i], place = 32 * i + lane;
      }
      const unsigned of_row = __reduce_max_sync(~0u, best);
      place =
          kPlaceBits ? ~of_row & kPlaceBits : __reduce_min_sync(~0u, best == of_row ? place : ~0u);
#pragma unroll
      for (int i = 0; i < kOwn; ++i) {
        if (32 * i + lane == place) own[i] = 0;
      }
      if (turn == lane) chosen = of_row, chosen_place = place;
    }
    if (kept == 0) largest = key_of(__shfl_sync(~0u, chosen, 0));
    total += terms[kept] = chosen ? expf(key_of(chosen) - largest) : 0;
    if (chosen) places[row * K + 32 * kept + lane] = chosen_place;
  }
  for (int distance = 1; distance < 32; distance *= 2)
    total += __shfl_xor_sync(~0u, total, distance);
#pragma unroll
  for (int kept = 0; kept < kKept; ++kept) {
    if (32 * kept + lane < K) shares[row * K + 32 * kept + lane] = terms[kept] / total;
  }
}
