// What the built-in collectives' kernels share. Their constants come from
// jax_ext/_ops/collectives/launch.py.
#pragma once

#include "jax_ext/comm/packets.cuh"
#include "jax_ext/comm/team.cuh"

using jax_ext::detail::BasicTeam;

// A chunk is what one rank sends to one other. A kernel's `packets` counts those of a chunk.
constexpr int kLanes = PERMUTES ? 1 : RANKS;

// The ranks that this one sends to and receives from, one of each a lane. -1 is nobody.
struct Routes {
  signed char destinations[8], sources[8];

  __device__ int to(int lane, int rank) const { return PERMUTES ? destinations[rank] : lane; }
  __device__ int from(int lane, int rank) const { return PERMUTES ? sources[rank] : lane; }
};

// An all-reduce's array may end in a packet of fewer bytes. It moves two at a time: NVRTC 13.0
// compiles "the low byte of a 16-bit float" as a conversion of its value.
__device__ __forceinline__ Packet load_tail(const Packet* tail, int bytes) {
  Packet packet{};
#pragma unroll
  for (int at = 0; at < 7; ++at) {
    const unsigned long long part =
        2 * at < bytes ? reinterpret_cast<const uint16_t*>(tail)[at] : 0;
    (at < 4 ? packet.low : packet.high) |= part << at % 4 * 16;
  }
  return packet;
}

__device__ __forceinline__ void store_tail(Packet* tail, int bytes, Packet packet) {
#pragma unroll
  for (int at = 0; at < 7; ++at) {
    if (2 * at >= bytes) break;
    reinterpret_cast<uint16_t*>(tail)[at] = (at < 4 ? packet.low : packet.high) >> at % 4 * 16;
  }
}
