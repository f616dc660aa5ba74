#include "ffi/runtime/fault_reporter.h"

#include <atomic>
#include <condition_variable>
#include <cstdio>

namespace jax_ext {

using namespace std::chrono_literals;
using detail::FaultNote;

FaultReporter::FaultReporter(const Device& device)
    : memory_(&device, Memory::kPinned, sizeof(FaultNote), counters.workspace_bytes),
      note_(new (memory_.data()) FaultNote{}),
      thread_([this](std::stop_token stop) { Patrol(stop); }) {}

void FaultReporter::Remember(unsigned call, const std::string& name) {
  std::lock_guard lock(mutex_);
  names_.try_emplace(call, name);
}

void FaultReporter::Patrol(std::stop_token stop) {
  std::condition_variable_any stopped;
  std::unique_lock lock(mutex_);
  uint64_t fault;
  while (!(fault = std::atomic_ref(note_->fault))) {
    if (stopped.wait_for(lock, stop, 200ms, [&] { return stop.stop_requested(); })) return;
  }
  std::fprintf(stderr, "jax_ext kernel '%s': %s. It ends with an illegal-address error.\n",
               names_[fault >> 32].c_str(),
               unsigned(fault) == FaultNote::kLateRank
                   ? "a rank did not arrive within JAX_EXT_TIMEOUT_S"
                   : "another rank is in a different collective");
  std::atomic_ref(note_->printed) = 1;
}

}  // namespace jax_ext
