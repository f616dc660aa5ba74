// Tells why a kernel gave up, which the GPU itself reports only as an illegal address.
#pragma once

#include <deque>
#include <thread>
#include <vector>

#include "ffi/runtime/cuda/memory.h"

namespace jax_ext {

// The reason and the fix. `fault` is that of a FaultMessage.
std::string DescribeFault(uint64_t fault);

// A line for each fault that this process's kernels have had. Each is also printed, once.
std::vector<std::string> Faults();

// Stops the threads that watch, since the driver's exit handlers may unmap the messages.
void StopWatchingForFaults();

// Watches the messages of one GPU.
class FaultReporter {
 public:
  explicit FaultReporter(const Device& device);
  ~FaultReporter();

  // For one module, or with `rank` for one team. It lasts as long as this does.
  detail::FaultMessage* NewMessage(std::optional<int> rank = std::nullopt);

  // Before a kernel can write to `message`. `call` is that of its `Team`, or 0.
  void Remember(detail::FaultMessage* message, unsigned call, std::string_view name);

 private:
  struct Writer {
    std::optional<int> rank;
    std::map<unsigned, std::string> names{};
  };

  friend std::vector<std::string> Faults();
  void Poll();

  const Device& device_;
  std::mutex pages_mutex_;
  std::deque<Memory> pages_;
  size_t messages_ = 0;
  std::mutex mutex_;
  std::map<detail::FaultMessage*, Writer> writers_;
  std::jthread thread_;
};

}  // namespace jax_ext
