// What a collective kernel takes: Team, Shared<T> and SharedTensorMap. It also declares the
// load/store part of NCCL's device API. See docs/guides/writing-collective-kernels.md.
#pragma once

#ifdef JAX_EXT_GIN
// NVRTC cannot compile this back end, so the runtime refuses it. It compiles all the others.
#define NCCL_GIN_EFA_GDA_ENABLE 0
#endif

// NVRTC cannot compile <nccl_device.h> as a whole, so this takes a part, after the headers that
// it uses without including them.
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

#include "jax_ext/comm/multimem.cuh"
#include "jax_ext/comm/shared.cuh"
#include "jax_ext/comm/team.cuh"

namespace jax_ext {
namespace detail {
class GinTeam;
}

// Take it as `const __grid_constant__ jax_ext::Team`.
struct Team : private detail::BasicTeam {
  using BasicTeam::rank;  // The position along the team's axes, or within the index group.
  using BasicTeam::signal;
  using BasicTeam::size;
  using BasicTeam::wait;

  // NCCL's teams: all ranks, those that this one reaches by pointer, and one rank of each such.
  __device__ __forceinline__ ncclTeam world() const { return {size, rank, 1}; }
  __device__ __forceinline__ ncclTeam lsa() const { return size > 1 ? ncclTeamLsa(comm) : world(); }
  __device__ __forceinline__ ncclTeam rail() const {
    return size > 1 ? ncclTeamRail(comm) : world();
  }
  __device__ __forceinline__ bool reaches(int peer) const {
    return unsigned(peer - near().first) < near().size;
  }

  // As BasicTeam's, among the ranks that this one reaches. Without GIN, those are all.
  __device__ __forceinline__ void sync() const { BasicTeam::sync(near()); }
  __device__ __forceinline__ void sync_relaxed() const { barrier<false>(near()); }

  // It has one LSA barrier for each block. With one rank there is none, and this is all zeros.
  ncclDevComm comm;

 private:
  __device__ __forceinline__ detail::Near near() const {
    return {rank - lsa().rank, lsa().nRanks, true};
  }

  friend class detail::GinTeam;
};
static_assert(sizeof(Team) == sizeof(detail::TeamHeader) + sizeof(ncclDevComm));

}  // namespace jax_ext
