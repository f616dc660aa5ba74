// What one rank has settled with the others of a communicator.
#pragma once

#include <exception>
#include <optional>

#include "ffi/runtime/cuda/device.h"
#include "ffi/runtime/nccl/api.h"
#include "ffi/runtime/team/host_exchange.h"

namespace jax_ext {

// It holds nothing on the GPU, and outlives runtimes: ranks stop and start theirs at different
// times, and find each other again through the exchange. Its team's lock guards it.
struct Group {
  // XLA may replace a communicator between runs, so look up the live one on every run.
  static Group& Get(const Device& device, ncclComm_t comm);

  const ncclComm_t comm;  // Null for a group of one rank.
  const ncclCommProperties properties;

  // The first use sets one of these.
  std::optional<HostExchange> exchange{};
  std::optional<std::string> why_no_device_route{};
  std::exception_ptr failed_set_up{};

  std::optional<bool> has_peer_atomics{};  // Once a kernel has needed them.
  bool has_announced_route = false;
};

}  // namespace jax_ext
