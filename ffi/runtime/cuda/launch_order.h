// Orders one GPU's kernels that wait for peers, so that they can neither share a workspace nor keep
// each other off the GPU. docs/design/overlap.md has the argument.
#pragma once

#include <mutex>

#include "ffi/runtime/cuda/event.h"

namespace jax_ext {

// The device's context must be current for all of it.
class LaunchOrder {
 public:
  // Calls that are `aside`, off the program's own stream, run one at a time. One that `runs_alone`
  // overlaps no other. Either way, the one that was enqueued first runs first.
  void Enqueue(CUstream stream, bool is_aside, bool runs_alone, auto launch) {
    if (std::lock_guard lock(mutex_);
        is_aside || (is_pending_ && (runs_alone || is_pending_alone_))) {
      latest_aside_.Hold(stream);
      if (!is_aside) is_pending_ = is_pending_alone_ = false;
    }
    // A stream aside already waits for what the program's own has so far.
    launch();
    if (!is_aside) return;
    std::lock_guard lock(mutex_);
    latest_aside_.Record(stream);
    is_pending_ = true, is_pending_alone_ |= runs_alone;
  }

 private:
  std::mutex mutex_;
  cuda::Event latest_aside_;
  // Of the calls aside that the program's own stream is not known to have waited for.
  bool is_pending_ = false, is_pending_alone_ = false;
};

}  // namespace jax_ext
