// A driver and an NCCL that keep books and run nothing. Their objects are on the heap, so the
// sanitizers see a use after free, a leak or a race.
#pragma once

#include <atomic>
#include <mutex>
#include <vector>

#include "ffi/core/parameters.h"
#include "ffi/runtime/nccl.h"

namespace fake_gpu {

// Allocations, modules, context references and windows.
inline std::atomic<int> live_objects;
// Stands for a kernel that waits for a peer: calls that free wait while it is locked.
inline std::mutex busy;
inline thread_local bool is_capturing, is_full;
// What cuTensorMapEncodeIm2col last got. Its descriptor holds only the address.
inline thread_local jax_ext::TensorMapFields encoded;

std::vector<jax_ext::nccl::Comm> NewCommunicators(int ranks);
// Where its windows are, from the first place that it gives out.
std::vector<uintptr_t> WindowOffsets(jax_ext::nccl::Comm comm);
// Also frees its windows, as NCCL does.
void Destroy(jax_ext::nccl::Comm comm);

}  // namespace fake_gpu
