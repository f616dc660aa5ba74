// Adds up the rows that the ranks have for each token, in float32 and in rank order.
#pragma once

#include "jax_ext/comm/reduction.cuh"
#include "share.cuh"

constexpr unsigned kPackets = COLUMNS * sizeof(T) / sizeof(Packet);  // Of a row.
using Summed = Run<kPackets, (RANKS > 2 ? 16 / RANKS : 8)>;

// `place(token, rank)` is the row of `array_on(rank)`, if below `rows`.
__device__ __forceinline__ void sum_rows(Packet* sums, Summed run, auto place, unsigned rows,
                                         auto array_on) {
  constexpr int kItems = Summed::kItems;
  // Apart, as each load of a row would wait for the load of a place behind it.
  unsigned places[RANKS][kItems];
#pragma unroll
  for (int rank = 0; rank < RANKS; ++rank) {
    run.look_up(places[rank], [&](unsigned token) { return place(token, rank); }, rows);
  }
  Packet terms[kItems][RANKS];
#pragma unroll
  for (int at = 0; at < kItems * RANKS; ++at) {
    const int item = at / RANKS, rank = at % RANKS;
    const size_t row = places[rank][item];
    terms[item][rank] = load_if(row < rows, array_on(rank) + row * kPackets + run.column(item));
  }
#pragma unroll
  for (int item = 0; item < kItems; ++item) {
    store_if(run.has(item), sums + run.index(item), reduce(terms[item]));
  }
}
