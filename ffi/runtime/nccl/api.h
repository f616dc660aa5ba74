// The part of NCCL 2.32's ABI that we call. NCCL reads `size` and `version` to serve callers of
// older layouts. ffi/tests/abi_check.cc holds these to NCCL's headers.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>

#include "ffi/runtime/base/library.h"

struct CUstream_st;

namespace jax_ext::nccl {

using Result = int;
using Comm = struct OpaqueComm*;
using Window = void*;

constexpr Result kInProgress = 7;
constexpr unsigned kMagic = 0xcafebeef;
constexpr unsigned kDeviceApiVersion = 23200;
constexpr int kUndefined = INT32_MIN;

struct Properties {
  size_t size = sizeof(Properties);
  unsigned magic = kMagic, version = kDeviceApiVersion;
  int rank = 0, ranks = 0, cuda_device = 0, nvml_device = 0;
  bool device_api = false, multimem = false;
  int gin_type = 0, lsa_teams = 0;
  int unread[2] = {};
  uint64_t hash = 0;
  char unread_tail[88] = {};
};

// Fields that we leave alone hold the values of NCCL's initializer.
struct Requirements {
  size_t size = sizeof(Requirements);
  unsigned magic = kMagic, version = kDeviceApiVersion;
  void *resources = nullptr, *teams = nullptr;
  bool lsa_multimem = false;
  int barriers = 0, lsa_barriers = 0, rail_gin_barriers = 0, ll_blocks = 0, ll_slots = 0;
  bool gin_force = false;
  int gin_contexts = 4, gin_signals = 0, gin_counters = 0, gin_connection = 0;
  bool gin_exclusive = false;
  int gin_queue_depth = 0, gin_traffic_class = kUndefined, world_gin_barriers = 0;
  bool gin_strong_signals = true, gin_va_signals = true;
  int gin_stride = 1, gin_type = 0;
  bool use_runtime_version = false;
  int cft_capabilities = 0, cft_barriers = 0;
  int* gin_ranks = nullptr;
  int gin_rank_count = 0;
};

struct Api {
  template <typename... Args>
  using Call = LibraryFunction<Result(Args...)>;

  void* library;
  Call<int*> version{library, "ncclGetVersion"};
  LibraryFunction<const char*(Result)> error_string{library, "ncclGetErrorString"};
  LibraryFunction<const char*(Comm)> last_error{library, "ncclGetLastError"};
  Call<Comm*, int, const int*> create_local_comms{library, "ncclCommInitAll"};
  Call<Comm> destroy_comm{library, "ncclCommDestroy"};
  Call<Comm, Result*> async_error{library, "ncclCommGetAsyncError"};
  Call<Comm, Properties*> properties{library, "ncclCommQueryProperties"};
  Call<Comm, const Requirements*, void*> create_device_comm{library, "ncclDevCommCreate"};
  Call<Comm, const void*> destroy_device_comm{library, "ncclDevCommDestroy"};
  Call<Comm, void*, size_t, Window*, int> register_window{library, "ncclCommWindowRegister"};
  Call<Comm, Window> deregister_window{library, "ncclCommWindowDeregister"};
  Call<Window, size_t, int, void**> peer_pointer{library, "ncclGetPeerDevicePointer"};
  Call<Window, size_t, void**> multimem_pointer{library, "ncclGetLsaMultimemDevicePointer"};
  Call<void**, size_t> allocate{library, "ncclMemAlloc"};
  Call<void*> free{library, "ncclMemFree"};

  using Reduction = Call<const void*, void*, size_t, int, int, Comm, CUstream_st*>;
  Call<Comm, int*> rank{library, "ncclCommUserRank"}, ranks{library, "ncclCommCount"};
  Reduction all_reduce{library, "ncclAllReduce"}, reduce_scatter{library, "ncclReduceScatter"};
  Call<const void*, void*, size_t, int, Comm, CUstream_st*> all_gather{library, "ncclAllGather"};
  Call<const void*, size_t, int, int, Comm, CUstream_st*> send{library, "ncclSend"};
  Call<void*, size_t, int, int, Comm, CUstream_st*> receive{library, "ncclRecv"};
  Call<> group_start{library, "ncclGroupStart"}, group_end{library, "ncclGroupEnd"};
};

// The NCCL that XLA loaded. Another copy would not understand XLA's communicators.
const Api& api();

// The version code of that library, or 0 if none is loaded.
int LoadedVersion();

// If that library is older than `needed`, a message that names both versions.
std::optional<std::string> WhyOlderThan(int needed);

// Waits for a call that a non-blocking communicator left in progress, and throws if it failed.
void Finish(Comm comm, const char* call, Result result);

template <typename... Parameters, typename... Args>
void Check(Comm comm, const Api::Call<Parameters...>& call, Args... args) {
  Finish(comm, call.name(), call(args...));
}

}  // namespace jax_ext::nccl
