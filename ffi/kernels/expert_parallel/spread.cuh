// Reads tokens once, and stores each on all the ranks that take it, as it is or quantised.
#pragma once

#include "share.cuh"
#if QUANTIZES
#include "../fp8/patch.cuh"
#endif

// What a thread stores at a time: a packet, or 8 quantised values.
struct alignas(QUANTIZES ? 8 : 16) Unit {
  uint32_t words[QUANTIZES ? 2 : 4];
};
constexpr unsigned kUnits = QUANTIZES ? COLUMNS / 8 : COLUMNS * sizeof(T) / 16;  // Of a row.
constexpr unsigned kScales = QUANTIZES ? COLUMNS / 128 : 1;
using Sent = Run<kUnits>;

// `place(token, rank)` is the token's row there, if below `rows`.
__device__ __forceinline__ void spread(const T* x, Share share, auto place, unsigned rows,
                                       auto values_on, auto scales_on) {
  constexpr int kItems = Sent::kItems;
  share.for_each<Sent>([&](Sent run) {
    Unit units[kItems];
#if QUANTIZES
    using namespace jax_ext::gemm;
    // As in a patch, a half warp has a block of 128 in each item.
    Packed<T> loaded[kItems] = {};
#pragma unroll
    for (int item = 0; item < kItems; ++item) {
      if (run.has(item)) loaded[item] = load_packed<true>(x + size_t{run.index(item)} * 8);
    }
    Eight<float> largest{};
#pragma unroll
    for (int item = 0; item < kItems; ++item) {
      largest[item] = largest_of(widened(loaded[item].unpacked()));
    }
    const float scale = scale_for<POWER_OF_TWO ? 23 : 0>(along_rows(largest, larger).own);
    if (const int item = threadIdx.x % 16 / 2;
        item < kItems && run.has(item) && threadIdx.x % 2 == 0) {
#pragma unroll
      for (int rank = 0; rank < RANKS; ++rank) {
        const unsigned row = place(run.row(item), rank);
        if (row < rows) scales_on(rank)[size_t{row} * kScales + run.column(item) / 16] = scale;
      }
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
          load_if(run.has(item), reinterpret_cast<const Packet*>(x) + run.index(item));
      memcpy(&units[item], &packet, sizeof packet);
    }
#endif
#pragma unroll
    for (int rank = 0; rank < RANKS; ++rank) {
      unsigned places[kItems];
      run.look_up(places, [&](unsigned token) { return place(token, rank); }, rows);
      Unit* const values = values_on(rank);
#pragma unroll
      for (int item = 0; item < kItems; ++item) {
        if (places[item] < rows)
          values[size_t{places[item]} * kUnits + run.column(item)] = units[item];
      }
    }
  });
}
