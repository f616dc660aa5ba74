// What a kernel takes to reach ranks on other hosts: all of collective.cuh, jax_ext::Gin, and
// NCCL's own ncclGin and barriers. See docs/guides/several-hosts.md.
#pragma once

#ifndef JAX_EXT_GIN
#error "a kernel that uses GIN declares it: pass Team(axis_name, gin=jax_ext.Gin(...))"
#endif

#include "jax_ext/collective.cuh"

#ifdef __CUDACC_RTC__  // It lacks these extensions of GCC's.
#define __builtin_memcpy memcpy
#define typeof(x) cuda::std::remove_reference_t<decltype(x)>
#endif
// clang-format off
#include <climits>
#include <cstdint>
#include <nccl_device/impl/gin__funcs.h>
#include <nccl_device/impl/gin_barrier__funcs.h>
#include <nccl_device/impl/barrier__funcs.h>
// clang-format on

#include "jax_ext/comm/gin.cuh"
