// The arrays of one launch may differ in their elements' types.
#pragma once

#include "jax_ext/comm/reduction.cuh"

// Calls `use` with a value of the launch's type number `element`.
__device__ __forceinline__ auto with_element(int element, auto use) {
  if (ELEMENTS > 4 && element == 4) return use(T4());
  if (ELEMENTS > 3 && element == 3) return use(T3());
  if (ELEMENTS > 2 && element == 2) return use(T2());
  if (ELEMENTS > 1 && element == 1) return use(T1());
  return use(T());
}

// The kernel that ffi/runtime/team/host_route.cc runs around NCCL's own. It converts one row for
// each blockIdx.y. Narrow rows are `stride` apart, and wide ones are dense.
extern "C" __global__ void jax_ext_convert(void* narrow_rows, void* wide_rows, size_t count,
                                           size_t stride, bool widens, int element) {
  with_element(element, [&]<typename Element>(Element) {
    auto* narrow_row = static_cast<Element*>(narrow_rows) + blockIdx.y * stride;
    auto* wide_row = static_cast<Wide<Element>*>(wide_rows) + blockIdx.y * count;
    for (size_t i = blockIdx.x * blockDim.x + threadIdx.x; i < count; i += gridDim.x * blockDim.x) {
      if (widens) {
        wide_row[i] = widen(narrow_row[i]);
      } else {
        narrow_row[i] = narrow<Element>(wide_row[i]);
      }
    }
  });
}
