// How a kernel gives up. An assertion would be simpler, but it is a function call, and any call
// makes ptxas serialise all of a kernel's wgmma instructions.
#pragma once

#include <stdint.h>

#include "jax_ext/abi/fault_message.h"

// The runtime sets it when it loads the module. Stored cubins have it under this name.
extern "C" {
__constant__ jax_ext::detail::FaultMessage* jax_ext_fault_note;
}

namespace jax_ext::detail {

__device__ __forceinline__ uint64_t nanoseconds() {
  uint64_t now;
  asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
  return now;
}

// The fault takes a moment, so keep waiting meanwhile. It is not a trap: near one, ptxas ignores
// the registers gained by grow_registers, and spills.
__device__ __forceinline__ void end_kernel() {
  asm volatile("st.volatile.global.u32 [%0], 0;" ::"l"(0ull));
}

// The same with a cause, in few enough instructions for a main loop.
template <FaultMessage::Cause kCause>
__device__ __forceinline__ void end_kernel() {
  asm volatile("st.volatile.global.u32 [%0], %1; fence.acq_rel.sys;" ::"l"(jax_ext_fault_note),
               "n"(unsigned(kCause)));
  end_kernel();
}

// `word` is one of the message's. It first lets the host print that, in case XLA ends the process
// at the fault.
__device__ __forceinline__ void give_up(volatile FaultMessage& message,
                                        volatile unsigned long long& word, uint64_t fault) {
  constexpr uint64_t kPatience = 2'000'000'000;
  word = fault;
  for (const uint64_t start = nanoseconds();; __nanosleep(1'000'000)) {
    if (message.printed || nanoseconds() - start > kPatience) end_kernel();
  }
}

}  // namespace jax_ext::detail
