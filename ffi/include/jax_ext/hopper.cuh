// Hopper's asynchronous instructions, under readable names. Include this file; how it is divided
// may change. docs/kernels.md lists the names.
#pragma once

#include "jax_ext/detail/cluster.cuh"
#include "jax_ext/detail/mbarrier.cuh"
#include "jax_ext/detail/shared_memory.cuh"
#include "jax_ext/detail/tma.cuh"
#include "jax_ext/detail/wgmma.cuh"
