// Sends each rank of a rail the rows that it wants, of several arrays at once. A piece stands for a
// fixed range of tokens, and begins with a mask of those that it holds. So both ends count the same
// pieces, without having traded any counts.
#include "../collectives/links.cuh"

struct Array {
  const Packet* from;
  Packet* to;        // It has a row for each rank and token.
  long long stride;  // From one rank's part of `from` to the next, or 0 if all get the same.
  int packets;       // Of a row.
};

struct Arrays {
  Array each[ARRAYS];
  int tokens, piece_tokens, row_packets;
};

// The rows of one piece, which has up to 32.
struct Range {
  __device__ __forceinline__ unsigned mask_in(const bool* wanted) const {
    const int lane = threadIdx.x % 32;
    return __ballot_sync(~0u, lane < count() && wanted[row(lane)]);
  }

  // Warps call `copy(array, token, place in the piece)` for each row in the mask.
  __device__ __forceinline__ void for_each(unsigned mask, auto copy) const {
    for (int token = threadIdx.x / 32; token < count(); token += THREADS / 32) {
      if (!(mask >> token & 1)) continue;
      int place = 1 + __popc(mask & (1u << token) - 1) * arrays.row_packets;
#pragma unroll 1
      for (const Array& array : arrays.each) copy(array, token, place), place += array.packets;
    }
  }

  // The first array tells later kernels which rows have come.
  __device__ __forceinline__ void mark_missing(unsigned mask) const {
    for (int token = threadIdx.x / 32; MARKS && token < count(); token += THREADS / 32) {
      const Array& array = arrays.each[0];
      if (!(mask >> token & 1)) copy_packets<32>(target(array, token), nullptr, array.packets);
    }
  }

  __device__ __forceinline__ const Packet* source(const Array& array, int token) const {
    return array.from + peer * array.stride + (first + token) * array.packets;
  }
  __device__ __forceinline__ Packet* target(const Array& array, int token) const {
    return array.to + row(token) * array.packets;
  }
  __device__ __forceinline__ long long row(int token) const {
    return 1ll * peer * arrays.tokens + first + token;
  }
  __device__ __forceinline__ int count() const {
    return max(min(arrays.tokens - first, 1ll * arrays.piece_tokens), 0ll);
  }

  const Arrays& arrays;
  int peer;
  long long first;
};

extern "C" __global__ void __launch_bounds__(THREADS, 1)
    jax_ext_network_rows(const __grid_constant__ jax_ext::Team team, const bool* wanted,
                         const __grid_constant__ Arrays arrays) {
  const LinkLayout layout(team.size);
  for (long long round = 0;; ++round) {
    auto on_busy_links = [&](auto step) {
      bool has_any = false;
#pragma unroll 1
      for (int number = blockIdx.x; number < layout.links; number += gridDim.x) {
        const Link link(team, layout, number);
        const Range range{arrays, link.peer,
                          (round * layout.lanes + link.lane) * arrays.piece_tokens};
        if (range.count()) step(link, range), has_any = true;
      }
      return has_any;
    };
    // Every send of a round comes before its waits, so no order of blocks or links can deadlock.
    const bool has_sent = on_busy_links([&](const Link& link, const Range& range) {
      const unsigned mask = range.mask_in(wanted);
      link.send(1 + __popc(mask) * arrays.row_packets, [&](Packet* piece) {
        if (threadIdx.x == 0) *piece = {mask};
        range.for_each(mask, [&](const Array& array, int token, int place) {
          copy_packets<32>(piece + place, range.source(array, token), array.packets);
        });
      });
    });

    const Range own{arrays, team.rank, (round * gridDim.x + blockIdx.x) * arrays.piece_tokens};
    if (!has_sent && !own.count()) return;
    const unsigned kept = own.mask_in(wanted);
    own.mark_missing(kept);
    own.for_each(kept, [&](const Array& array, int token, int) {
      copy_packets<32>(own.target(array, token), own.source(array, token), array.packets);
    });

    on_busy_links([&](const Link& link, const Range& range) {
      link.receive([&](const Packet* piece) {
        const unsigned mask = load_if(true, piece).low;
        range.mark_missing(mask);
        range.for_each(mask, [&](const Array& array, int token, int place) {
          copy_packets<32>(range.target(array, token), piece + place, array.packets);
        });
      });
    });
  }
}
