// The functions of NCCL that we call. The library may be older or newer than the build's headers.
#pragma once

#include <optional>

#include "ffi/runtime/base/library.h"
#include "ffi/runtime/nccl/headers.h"

namespace jax_ext::nccl {

// The oldest whose device API we can use.
constexpr int kDeviceApiVersion = NCCL_VERSION(2, 32, 0);

struct Api {
  void* library;
#define JAX_EXT_FUNCTION(member, symbol) \
  LibraryFunction<decltype(&symbol)> member { library, #symbol }
  JAX_EXT_FUNCTION(version, ncclGetVersion);
  JAX_EXT_FUNCTION(error_string, ncclGetErrorString);
  JAX_EXT_FUNCTION(last_error, ncclGetLastError);
  JAX_EXT_FUNCTION(create_local_comms, ncclCommInitAll);
  JAX_EXT_FUNCTION(destroy_comm, ncclCommDestroy);
  JAX_EXT_FUNCTION(async_error, ncclCommGetAsyncError);
  JAX_EXT_FUNCTION(properties, ncclCommQueryProperties);
  JAX_EXT_FUNCTION(create_device_comm, ncclDevCommCreate);
  JAX_EXT_FUNCTION(destroy_device_comm, ncclDevCommDestroy);
  JAX_EXT_FUNCTION(register_window, ncclCommWindowRegister);
  JAX_EXT_FUNCTION(deregister_window, ncclCommWindowDeregister);
  JAX_EXT_FUNCTION(register_buffer, ncclCommRegister);
  JAX_EXT_FUNCTION(deregister_buffer, ncclCommDeregister);
  JAX_EXT_FUNCTION(lsa_pointer, ncclGetLsaDevicePointer);
  JAX_EXT_FUNCTION(multimem_pointer, ncclGetLsaMultimemDevicePointer);
  JAX_EXT_FUNCTION(allocate, ncclMemAlloc);
  JAX_EXT_FUNCTION(free, ncclMemFree);
  JAX_EXT_FUNCTION(rank, ncclCommUserRank);
  JAX_EXT_FUNCTION(ranks, ncclCommCount);
  JAX_EXT_FUNCTION(all_reduce, ncclAllReduce);
  JAX_EXT_FUNCTION(reduce_scatter, ncclReduceScatter);
  JAX_EXT_FUNCTION(all_gather, ncclAllGather);
  JAX_EXT_FUNCTION(send, ncclSend);
  JAX_EXT_FUNCTION(receive, ncclRecv);
  JAX_EXT_FUNCTION(group_start, ncclGroupStart);
  JAX_EXT_FUNCTION(group_end, ncclGroupEnd);
#undef JAX_EXT_FUNCTION
};

// The NCCL that XLA loaded. Another copy would not understand XLA's communicators.
const Api& api();

// The version code of that library, or 0 if none is loaded.
int LoadedVersion();

// If that library is older than `needed`, a message that names both versions.
std::optional<std::string> WhyOlderThan(int needed);

// For a library of kDeviceApiVersion or later to fill in. An older one would misread it.
ncclCommProperties BlankProperties();

// The defaults, for an ncclDevComm in the layout of `version`.
ncclDevCommRequirements DefaultRequirements(int version);

// Waits for a call that a non-blocking communicator left in progress, and throws if it failed.
void Finish(ncclComm_t comm, const char* call, ncclResult_t result);

void Check(ncclComm_t comm, const auto& function, auto... args) {
  Finish(comm, function.name(), function(args...));
}

}  // namespace jax_ext::nccl
