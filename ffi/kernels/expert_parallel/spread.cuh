// Reads tokens once, and stores each on all the ranks that take it, as it is or quantised.
#pragma once

#include "share.cuh"
#if QUANTIZES
#include "../fp8/patch.cuh"
#endif

constexpr int kItems = 8;

// What a thread stores at a time: a packet, or 8 quantised values.
struct alignas(QUANTIZES ? 8 : 16) Unit {
  uint32_t words[QUANTIZES ? 2 : 4];
};
constexpr unsigned kUnits = QUANTIZES ? COLUMNS / 8 : COLUMNS * sizeof(T) / 16;  // Of a row.
constexpr unsigned kScales = QUANTIZES ? COLUMNS / 128 : 1;

// `place(token, rank)` is the token's row there, if below `rows`.
template <unsigned kAcross, typename Value>
__device__ __forceinline__ void to_each_rank(unsigned index, Value value, auto place, unsigned rows,
                                             auto array_on) {
#pragma unroll
  for (int rank = 0; rank < RANKS; ++rank) {
    const unsigned row = place(index / kAcross, rank);
    if (row < rows) array_on(rank)[size_t{row} * kAcross + index % kAcross] = value;
  }
}

__device__ __forceinline__ void spread(const T* x, Share share, auto place, unsigned rows,
                                       auto values_on, auto scales_on) {
  share.for_each<kItems>([&](unsigned first) {
    auto exists = [&](int item) { return first + 32 * item < share.end; };
    Unit units[kItems];
#if QUANTIZES
    using namespace jax_ext::gemm;
    // As in a patch, a half warp has a block of 128 in each item.
    Packed<T> loaded[kItems] = {};
#pragma unroll
    for (int item = 0; item < kItems; ++item) {
      if (exists(item)) loaded[item] = load_packed<true>(x + size_t{first + 32 * item} * 8);
    }
    Eight<float> largest;
#pragma unroll
    for (int item = 0; item < kItems; ++item) {
      largest[item] = largest_of(widened(loaded[item].unpacked()));
    }
    const float scale = scale_for<POWER_OF_TWO ? 23 : 0>(along_rows(largest, larger).own);
    if (const int item = threadIdx.x % 16 / 2; exists(item) && threadIdx.x % 2 == 0) {
      to_each_rank<kScales>((first + 32 * item) / 16, scale, place, rows, scales_on);
    }
    const PerRow<float> inverses{scalars::quick_inverse(scale)};
#pragma unroll
    for (int item = 0; item < kItems; ++item) {
      const uint2 bytes = to_e4m3(widened(loaded[item].unpacked()), inverses[item]);
      units[item] = {bytes.x, bytes.y};
    }
#else
#pragma unroll
    for (int item = 0; item < kItems; ++item) {
      const Packet packet =
          load_if(exists(item), reinterpret_cast<const Packet*>(x) + first + 32 * item);
      memcpy(&units[item], &packet, sizeof packet);
    }
#endif
#pragma unroll
    for (int item = 0; item < kItems; ++item) {
      if (!exists(item)) break;
      to_each_rank<kUnits>(first + 32 * item, units[item], place, rows, values_on);
    }
  });
}
