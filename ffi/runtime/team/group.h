// What one rank has settled with the others of a communicator.
#pragma once

#include <exception>
#include <functional>
#include <optional>

#include "ffi/runtime/cuda/memory.h"
#include "ffi/runtime/nccl/api.h"
#include "ffi/runtime/team/host_exchange.h"

namespace jax_ext {

// Thrown on every rank alike, so the group can go on.
struct Refusal : std::runtime_error {
  using runtime_error::runtime_error;
};

constexpr auto kHowToStaySymmetric =
    ". Make it with jax_ext.symmetric, and pass it to the jitted function and the kernel as it is. "
    "If the kernel updates it, donate it and return the update, or XLA moves it to a copy";

// It holds nothing on the GPU, and outlives runtimes: ranks stop and start theirs at different
// times, and find each other again through the exchange. Its team's lock guards it.
struct Group {
  // XLA may replace a communicator between runs, so look up the live one on every run.
  static Group& Get(const Device& device, ncclComm_t comm);

  // The ranks that this one reaches by pointer: NCCL's LSA team.
  int near_size() const { return properties.nRanks / std::max(properties.nLsaTeams, 1); }
  int near_first() const { return properties.rank - properties.rank % near_size(); }

  // Memory that can become a window.
  std::unique_ptr<Memory> NewShareable(Device& device, size_t bytes) const;
  // Collective, the first time.
  void CheckPeerAtomics(Device& device,
                        const std::function<std::vector<uint64_t>(uint64_t)>& gather);

  const ncclComm_t comm;  // Null for a group of one rank.
  const ncclCommProperties properties;

  // The first use sets one of these.
  std::optional<HostExchange> exchange{};
  std::optional<std::string> why_no_device_route{};
  std::exception_ptr failed_set_up{};
  bool lacks_only_exchange = false;  // Of all that the device route needs.

  std::optional<bool> has_peer_atomics{};  // Once a kernel has needed them.
  bool has_announced_route = false;
};

}  // namespace jax_ext
