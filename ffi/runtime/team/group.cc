#include "ffi/runtime/team/group.h"

namespace jax_ext {

Group& Group::Get(const Device& device, nccl::Comm comm) {
  static std::mutex mutex;
  // Never destroyed: XLA's threads may still launch while the process exits.
  static auto& groups = *new std::map<std::tuple<int, nccl::Comm, uint64_t>, Group*>;

  nccl::Properties properties;
  if (!comm) {
    properties.ranks = 1;
  } else if (!nccl::WhyOlderThan(
                 nccl::kDeviceApiVersion)) {  // An older one would misread the struct.
    nccl::Check(comm, nccl::api().properties, comm, &properties);
  }
  std::lock_guard lock(mutex);
  // The hash tells a new communicator from a destroyed one that had the same address.
  Group*& group = groups[{device.ordinal(), comm, properties.hash}];
  if (!group) group = new Group{comm, properties};
  return *group;
}

}  // namespace jax_ext
