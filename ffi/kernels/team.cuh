// The device side of a collective kernel: its ranks, their buffers, and a barrier between them.
#pragma once

// NVRTC cannot compile <nccl_device.h> as a whole, so this takes only the load/store part, after
// the headers that it uses without including them.
#include <cooperative_groups.h>
#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>
#include <stdint.h>

#include <cuda/atomic>
#include <cuda/std/type_traits>
#include <cuda/std/utility>
// clang-format off
#undef __host__
#define __host__
#include <nccl_device/coop.h>
#include <nccl_device/impl/core__funcs.h>
#include <nccl_device/impl/comm__funcs.h>
#include <nccl_device/impl/lsa_barrier__funcs.h>
#include <nccl_device/impl/ptr__funcs.h>
// clang-format on

#include "team_layout.h"

namespace jax_ext {

struct Team : TeamHeader {
  ncclDevComm comm;
};
static_assert(sizeof(Team) == sizeof(TeamHeader) + sizeof(ncclDevComm));

// A buffer that every rank of the team can read and write.
template <typename T>
struct Shared : SharedLayout {
  __device__ __forceinline__ T* on(int rank) const { return static_cast<T*>(peers[rank]); }
};

// A barrier between the blocks that have this block's index on each rank, which must be below
// kTeamBarriers. Its epoch lives on the device and carries over from kernel to kernel.
class TeamBarrier {
 public:
  __device__ TeamBarrier(const Team& team, const char* operation)
      : session_(ncclCoopCta(), team.comm, ncclTeamTagLsa(), blockIdx.x),
        timeout_cycles_(team.timeout_cycles),
        operation_(operation) {}

  // The whole block calls this. Accesses before it, on any rank, precede those after it.
  __device__ void sync() {
    const ncclResult_t result =
        session_.sync(ncclCoopCta(), cuda::memory_order_acq_rel, timeout_cycles_);
    // Only the thread that watched a late rank knows of it, and no other may go on.
    if (!__syncthreads_or(result != ncclSuccess)) return;
    if (threadIdx.x == 0) {
      __assertfail("a rank did not arrive within JAX_EXT_TIMEOUT_S", "jax_ext", 0, operation_, 1);
    }
    __syncthreads();
    __trap();
  }

 private:
  ncclLsaBarrierSession<ncclCoopCta> session_;
  unsigned long long timeout_cycles_;
  const char* operation_;
};

}  // namespace jax_ext
