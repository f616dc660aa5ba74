// Moves 16 bytes at a time through global memory.
#pragma once

#include "jax_ext/abi/workspace_layout.h"

using jax_ext::detail::Packet;

// Predicated, not branched around, so that a thread's loads are all in flight before the first use.
__device__ __forceinline__ Packet load_if(bool wanted, const Packet* address) {
  Packet packet{};
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %3, 0;\n"
      "  @p ld.global.L1::no_allocate.v2.u64 {%0, %1}, [%2]; }"
      : "+l"(packet.low), "+l"(packet.high)
      : "l"(address), "r"(int(wanted))
      : "memory");
  return packet;
}

__device__ __forceinline__ void store_if(bool wanted, Packet* address, Packet packet) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %3, 0; @p st.global.v2.u64 [%0], {%1, %2}; }"
               :
               : "l"(address), "l"(packet.low), "l"(packet.high), "r"(int(wanted))
               : "memory");
}
