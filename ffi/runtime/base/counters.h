#pragma once

#include <atomic>
#include <cstdint>

namespace jax_ext {

using Counter = std::atomic<int64_t>;

struct Counters {
  // What this process holds.
  Counter bytes_held, bytes_in_use, workspace_bytes, host_bytes, windows, modules, runtimes;
  Counter fault_message_bytes;
  // What its collectives have done. Tests read these to learn which route a call took.
  Counter registrations, table_updates, device_calls, host_calls, captured_calls;
  Counter calls_aside, switch_calls, staged_calls, rendezvous;
};

inline Counters counters;

// Adds to a counter while it lives.
class Tally {
 public:
  Tally(Counter& counter, int64_t amount = 1) : counter_(counter), amount_(amount) {
    counter_ += amount_;
  }
  Tally(const Tally&) = delete;
  ~Tally() { counter_ -= amount_; }

 private:
  Counter& counter_;
  int64_t amount_;
};

}  // namespace jax_ext
