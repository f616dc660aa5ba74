// Borrows XLA's communicators.
#pragma once

#include <span>

#include "ffi/runtime/nccl/api.h"
#include "xla/ffi/api/collectives_c_api.h"

namespace jax_ext {

struct ReplicaGroups {
  // Names a communicator that serves only our calls on these groups. On the default one, our
  // windows would compete with XLA's for NCCL's address space, which holds the preallocated pool
  // once. And XLA destroys a communicator, even with kernels queued, to split it again from a
  // larger one of the same id.
  int64_t CommunicationId() const;

  std::span<const int64_t> devices;  // One group after another.
  int64_t size;
  // Such calls have a communicator apart. With GIN, NCCL pins all its windows for the network.
  bool is_wide = false;
};

// An FFI extension. XLA's C++ wrapper insists on one minor version, but the C structs carry their
// size and work on all.
struct Communicators {
  using CExtension = XLA_FFI_Collectives_Extension;
  using Type = Communicators;

  static constexpr auto kName = "Collectives";
  static constexpr int32_t kExtensionType = XLA_FFI_Extension_Collectives;
  static constexpr int32_t kMajorVersion = 0, kMinorVersion = 1;
  static bool Support(int32_t major, int32_t) { return major == kMajorVersion; }
  static Type Create(const XLA_FFI_Api* api, const CExtension* extension) {
    return {api, extension};
  }

  // In Prepare.
  void Request(ReplicaGroups groups) const;
  // In the later stages. It is null for groups of one rank.
  ncclComm_t Get(ReplicaGroups groups) const;

  const XLA_FFI_Api* api;
  const CExtension* extension;
};

}  // namespace jax_ext
