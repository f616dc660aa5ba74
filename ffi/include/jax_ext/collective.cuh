// What a collective kernel takes: Team, Shared<T> and SharedTensorMap. It also declares the
// load/store part of NCCL's device API. See docs/guides/writing-collective-kernels.md.
#pragma once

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

// Take it as `const __grid_constant__ jax_ext::Team`.
struct Team : private detail::BasicTeam {
  using BasicTeam::rank;  // The position along the team's axes, or within the index group.
  using BasicTeam::signal;
  using BasicTeam::size;
  using BasicTeam::sync;
  using BasicTeam::sync_relaxed;
  using BasicTeam::wait;

  // It has one LSA barrier for each block. With one rank there is none, and this is all zeros.
  ncclDevComm comm;
};
static_assert(sizeof(Team) == sizeof(detail::TeamHeader) + sizeof(ncclDevComm));

}  // namespace jax_ext
