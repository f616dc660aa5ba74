// The size of a team's workspace. docs/design/hosts.md has the formula.
#pragma once

#include "ffi/include/jax_ext/abi/gin_layout.h"
#include "ffi/include/jax_ext/abi/workspace_layout.h"
#include "ffi/runtime/cuda/kernel_call.h"

namespace jax_ext {

// Of one channel, in a group of `ranks` of which `near` reach each other by pointer.
constexpr size_t ChannelBytes(int ranks, int near, const GinNeeds& gin) {
  using namespace detail;
  size_t rest = 0;
  if (gin.has_links) {
    rest = LinkLayout(ranks).bytes();
  } else if (gin.is_declared()) {
    rest = GinLayout{ranks / near, gin.signals}.semaphore(gin.contexts, 0);
  } else if (ranks <= kMaxRanks) {
    rest = MailboxBytes(ranks) + sizeof(ProgressCounters);
  }
  return BarrierBytes(near) +
         (rest + alignof(GinState) - 1) / alignof(GinState) * alignof(GinState);
}

}  // namespace jax_ext
