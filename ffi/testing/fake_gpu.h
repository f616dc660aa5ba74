// A driver and an NCCL that track their objects and run nothing. Those are on the heap, so the
// sanitizers see a use after free, a leak or a race.
#pragma once

#include <atomic>
#include <functional>
#include <mutex>
#include <set>
#include <vector>

#include "ffi/core/parameters.h"
#include "ffi/runtime/nccl/api.h"

namespace fake_gpu {

// Allocations, modules, context references and windows.
inline std::atomic<int> live_objects;
// Stands for a kernel that waits for a peer: calls that free wait while it is locked.
inline std::mutex busy;
inline thread_local bool is_capturing, is_full;
// What cuTensorMapEncodeIm2col last got. Its descriptor holds only the address.
inline thread_local jax_ext::TensorMapFields encoded;

struct Launch {
  std::set<size_t> follows;  // The launches that have ended when it begins.
  const void* workspace = nullptr;
};
// If set, it gets this thread's launches.
inline thread_local std::vector<Launch>* launches;
inline thread_local std::vector<std::tuple<const void*, size_t, ncclDataType_t>> all_reduces;
inline thread_local std::vector<std::tuple<void*, void*, size_t>> copies;  // To, from and bytes.
// If set, it gets the parameters of this thread's collective kernels.
inline thread_local std::function<void(void**)> on_launch;
inline thread_local std::function<void()> on_all_gather;
inline thread_local ncclDevCommRequirements required;
inline thread_local int writes_to_peers, buffers_for_nccl;

struct Machine {
  // Making a window or a device communicator then returns success at once, and ends on a thread.
  bool is_non_blocking = false;
  bool has_multimem = false, refuses_multimem = false;
  size_t window_space = 80ull << 30;
  int hosts = 1;
  int gin_back_end = 0;                          // As NCCL numbers them.
  bool has_only_rails = false, gathers = false;  // With `gathers`, ncclAllGather moves words.
};
inline std::atomic<bool> has_peer_atomics;
inline std::atomic<int> multimem_requests;

// Stands for one of XLA's, and has no memory behind it.
void* NewAllocation(size_t size);
void DeleteAllocation(void* address);

std::vector<ncclComm_t> NewCommunicators(int ranks, Machine machine = {});
// Where its windows are, from the first place that it gives out.
std::vector<uintptr_t> WindowOffsets(ncclComm_t comm);
// Also frees its windows, as NCCL does.
void Destroy(ncclComm_t comm);

}  // namespace fake_gpu
