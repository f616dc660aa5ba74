#include "ffi/runtime/team/group.h"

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

}  // namespace jax_ext
