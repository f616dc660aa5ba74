#pragma once

#include <stdint.h>

#if __CUDA_ARCH__ < 900
#error "jax_ext/hopper.cuh needs a Hopper GPU (compute capability 9.0), and this GPU is older"
#endif

namespace jax_ext {

// The block's dynamic shared memory, aligned for any swizzled tile.
template <typename T>
__device__ __forceinline__ T& dynamic_shared() {
  extern __shared__ __align__(1024) unsigned char jax_ext_dynamic_shared[];
  return *reinterpret_cast<T*>(jax_ext_dynamic_shared);
}

// A pointer into shared memory, as PTX instructions take it.
__device__ __forceinline__ uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

// Lets TMA and wgmma see this thread's earlier writes to shared memory. Every writing thread
// calls it, before the barrier that precedes the copy or the product.
__device__ __forceinline__ void fence_async_proxy() {
  asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
}

}  // namespace jax_ext
