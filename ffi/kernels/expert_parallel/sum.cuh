// Adds up the rows that the ranks have for each token, in float32 and in rank order.
#pragma once

#include "jax_ext/comm/reduction.cuh"
#include "share.cuh"

constexpr unsigned kPackets = COLUMNS * sizeof(T) / sizeof(Packet);  // Of a row.

// `place(token, rank)` is the row of `array_on(rank)`, if below `rows`.
__device__ __forceinline__ void sum_rows(Packet* sums, Share share, auto place, unsigned rows,
                                         auto array_on) {
  constexpr int kItems = RANKS > 2 ? 16 / RANKS : 8;
  share.for_each<kItems>([&](unsigned first) {
    // Apart, as each load of a row would wait for the load of a place behind it.
    unsigned places[kItems][RANKS];
#pragma unroll
    for (int at = 0; at < kItems * RANKS; ++at) {
      const unsigned index = first + 32 * (at / RANKS);
      places[at / RANKS][at % RANKS] =
          index < share.end ? place(index / kPackets, at % RANKS) : rows;
    }
    Packet terms[kItems][RANKS];
#pragma unroll
    for (int at = 0; at < kItems * RANKS; ++at) {
      const int item = at / RANKS, rank = at % RANKS;
      const size_t row = places[item][rank];
      const Packet* term = array_on(rank) + row * kPackets + (first + 32 * item) % kPackets;
      terms[item][rank] = load_if(row < rows, term);
    }
#pragma unroll
    for (int item = 0; item < kItems; ++item) {
      const unsigned index = first + 32 * item;
      store_if(index < share.end, sums + index, reduce(terms[item]));
    }
  });
}
