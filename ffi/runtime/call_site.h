// One call in a compiled program. Through these, a program keeps the runtime alive.
#pragma once

#include "ffi/runtime/runtime.h"

namespace jax_ext {

class CallSite {
 public:
  CallSite(Runtime::Token runtime, const Attributes& attributes)
      : runtime(std::move(runtime)), kernel(attributes) {}

  // A program's devices share its call sites.
  Capture& CaptureOn(const Device& device) {
    std::lock_guard lock(mutex_);
    return captures_[&device];
  }

  const Runtime::Token runtime;
  const KernelCall kernel;
  Lockstep lockstep;

 private:
  std::mutex mutex_;
  std::map<const Device*, Capture> captures_;
};

}  // namespace jax_ext
