#pragma once

#include <stdint.h>

namespace jax_ext::detail {

__device__ __forceinline__ uint64_t nanoseconds() {
  uint64_t now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

// For a wait that has timed out. The fault takes a moment, so keep waiting meanwhile. It is not a
// trap: near one, ptxas ignores the registers gained by grow_registers, and spills.
__device__ __forceinline__ void end_kernel() {
  asm volatile("st.volatile.global.u32 [%0], 0;" ::"l"(0ull));
}

}  // namespace jax_ext::detail
