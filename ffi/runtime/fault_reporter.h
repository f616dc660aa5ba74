// Prints why a collective kernel gave up. A kernel cannot do that itself: an assertion is a
// function call, and any call makes ptxas serialise all of a kernel's wgmma instructions.
#pragma once

#include <thread>

#include "ffi/runtime/memory.h"

namespace jax_ext {

class FaultReporter {
 public:
  explicit FaultReporter(const Device& device);

  // For a kernel's `Team`.
  detail::FaultNote* note() const { return note_; }

  // Before a kernel runs with this `call` in its `Team`.
  void Remember(unsigned call, const std::string& name);

 private:
  void Patrol(std::stop_token stop);

  Memory memory_;
  detail::FaultNote* note_;
  std::mutex mutex_;
  std::map<unsigned, std::string> names_;
  std::jthread thread_;
};

}  // namespace jax_ext
