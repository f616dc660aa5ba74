#include "ffi/runtime/team/group.h"

#include <algorithm>

namespace jax_ext {

Group& Group::Get(const Device& device, ncclComm_t comm) {
  static std::mutex mutex;
  // Never destroyed: XLA's threads may still launch while the process exits.
  static auto& groups = *new std::map<std::tuple<int, ncclComm_t, uint64_t>, Group*>;

  ncclCommProperties properties = nccl::BlankProperties();
  if (!comm) {
    properties.nRanks = 1;
  } else if (!nccl::WhyOlderThan(nccl::kDeviceApiVersion)) {
    nccl::Check(comm, nccl::api().properties, comm, &properties);
  }
  std::lock_guard lock(mutex);
  // The hash tells a new communicator from a destroyed one that had the same address.
  Group*& group = groups[{device.ordinal(), comm, properties.commHash}];
  if (!group) group = new Group{comm, properties};
  return *group;
}

std::unique_ptr<Memory> Group::NewShareable(Device& device, size_t bytes) const {
  return std::make_unique<Memory>(&device, comm ? Memory::kShareable : Memory::kDevice, bytes,
                                  counters.workspace_bytes);
}

void Group::CheckPeerAtomics(Device& device,
                             const std::function<std::vector<uint64_t>(uint64_t)>& gather) {
  if (!has_peer_atomics) {
    const auto addresses = gather(device.PciAddress());
    const bool from_here =
        std::ranges::all_of(std::span(addresses).subspan(near_first(), near_size()),
                            [&](uint64_t peer) { return device.MayUseAtomicsOn(peer); });
    has_peer_atomics = std::ranges::min(gather(from_here));
  }
  if (*has_peer_atomics) return;
  Fail<Refusal>(
      "it has atomics of system scope, which the link between these GPUs does not carry; ",
      "use loads and stores on peers' memory and device scope on a rank's own, or ",
      "export a stored program again");
}

}  // namespace jax_ext
