// One call in a compiled program. Through these, a program keeps the runtime alive.
#pragma once

#include "ffi/runtime/runtime.h"

namespace jax_ext {

class CallSite {
 public:
  CallSite(Runtime::Token runtime, const Attributes& attributes)
      : runtime(std::move(runtime)), kernel(attributes) {}

  // XLA's first two stages of a collective.
  void Prepare(Device& device) {
    lockstep_.Join(device.ordinal());
    kernel.Load(device);
  }
  void Initialize(Team& team, Device& device, Buffers buffers, uint64_t run, CUstream stream) {
    const Lockstep::Rank in_step(lockstep_, device.ordinal());
    team.Initialize(kernel, buffers, CaptureOn(device), run, stream, in_step);
    if (kernel.collective->is_wide) in_step.Finish();
  }

  // A program's devices share its call sites.
  Capture& CaptureOn(const Device& device) {
    std::lock_guard lock(mutex_);
    return captures_[&device];
  }

  const Runtime::Token runtime;
  const KernelCall kernel;

 private:
  Lockstep lockstep_;
  std::mutex mutex_;
  std::map<const Device*, Capture> captures_;
};

}  // namespace jax_ext
