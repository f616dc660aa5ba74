#include "ffi/handlers/communicators.h"

#include "xla/ffi/api/ffi.h"

namespace jax_ext {
namespace {

template <typename Args>
Args Invoke(const Communicators& xla,
            XLA_FFI_Error* (*function)(const Communicators::CExtension*, Args*),
            ReplicaGroups groups) {
  Args args{};
  const size_t size = groups.size;
  if (size == 1) return args;
  std::vector<XLA_FFI_ReplicaGroup> rows;
  for (size_t at = 0; at < groups.devices.size(); at += size) {
    rows.push_back({&groups.devices[at], size});
  }
  args.struct_size = sizeof(Args);
  args.group_mode = XLA_FFI_GROUP_FLATTENED_ID;
  args.groups = rows.data();
  args.num_groups = rows.size();
  args.communication_id = groups.CommunicationId();
  if (XLA_FFI_Error* error = function(xla.extension, &args)) {
    std::string message = xla::ffi::internal::GetErrorMessage(xla.api, error);
    xla::ffi::internal::DestroyError(xla.api, error);
    Fail("XLA could not provide a communicator: ", message);
  }
  return args;
}

}  // namespace

int64_t ReplicaGroups::CommunicationId() const {
  uint64_t hash = is_wide ? -size : size;
  for (int64_t device : devices) hash = hash * 1'000'003 + device;
  return hash % (1ull << 61) + (1ull << 61);
}

void Communicators::Request(ReplicaGroups groups) const {
  Invoke(*this, extension->request_communicator, groups);
}

ncclComm_t Communicators::Get(ReplicaGroups groups) const {
  return ncclComm_t(Invoke(*this, extension->get_communicator, groups).communicator);
}

}  // namespace jax_ext
