// Bounds the time that NCCL's own kernels wait for a peer, which NCCL does not.
#pragma once

#include <atomic>
#include <functional>
#include <thread>

#include "ffi/runtime/base/timeout.h"
#include "ffi/runtime/cuda/memory.h"

namespace jax_ext {

class Watchdog {
 public:
  // `end_context` launches a kernel that fails, which ends everything on the device.
  Watchdog(Device& device, detail::FaultMessage& message,
           std::function<void(CUstream)> end_context);
  ~Watchdog();

  void set_timeout(Seconds timeout) { timeout_ = timeout; }

  // If the work that `enqueue` puts on `stream` runs for longer than the timeout, this reports that
  // for `call` and ends the context. If another thread's driver call blocks that launch too, the
  // only way out is to end the process.
  void Watch(CUstream stream, unsigned call, const std::function<void()>& enqueue);

 private:
  void Patrol(std::stop_token stop);
  void GiveUp(uint64_t fault);

  Device& device_;
  detail::FaultMessage& fault_message_;
  const std::function<void(CUstream)> end_context_;
  Memory heartbeat_memory_;
  CUstream side_stream_;
  // In host memory that the device writes.
  struct Heartbeat {
    uint64_t running;  // The fault to report if it does not end, or 0.
    uint64_t started;  // Set with each start, and cleared by the thread that watches.
  }* heartbeat_;
  std::atomic<bool> enqueuing_;
  std::atomic<Seconds> timeout_;
  std::jthread thread_;
};

}  // namespace jax_ext
