// Hopper's asynchronous instructions, under readable names. Include this file; how it is divided
// may change. docs/reference/device-header.md lists the names.
#pragma once

#include "jax_ext/sm90/cluster.cuh"
#include "jax_ext/sm90/mbarrier.cuh"
#include "jax_ext/sm90/shared_memory.cuh"
#include "jax_ext/sm90/tma.cuh"
#include "jax_ext/sm90/wgmma.cuh"
