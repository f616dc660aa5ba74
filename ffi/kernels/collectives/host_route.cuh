// The kernel that ffi/runtime/host_route.cc runs around NCCL's own.
#pragma once

#include "jax_ext/comm/reduction.cuh"

// Converts one row for each blockIdx.y. Narrow rows are `stride` apart, and wide ones are dense.
extern "C" __global__ void jax_ext_convert(T* narrow_rows, Wide* wide_rows, size_t count,
                                           size_t stride, bool widens) {
  narrow_rows += blockIdx.y * stride;
  wide_rows += blockIdx.y * count;
  for (size_t i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += gridDim.x * blockDim.x) {
    if (widens) {
      wide_rows[i] = widen(narrow_rows[i]);
    } else {
      narrow_rows[i] = narrow(wide_rows[i]);
    }
  }
}
