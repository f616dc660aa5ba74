// Loads and stores that the switch spreads over all ranks. Their addresses come from
// Shared::multimem(), and are multiples of 16 bytes. They order like any other access to a peer.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cuda/std/type_traits>

namespace jax_ext {

template <typename T>
struct alignas(16) Vector {
  static constexpr int kSize = 16 / sizeof(T);

  T at[kSize];
};

// The sums over all ranks, in an order that the switch chooses. 16-bit floats are added in f32.
template <typename T>
__device__ __forceinline__ Vector<T> multimem_load_sum(const T* address) {
  uint4 x;
#define JAX_EXT_LOAD_SUM(type)                                                             \
  asm volatile("multimem.ld_reduce.relaxed.sys.global.add" type " {%0, %1, %2, %3}, [%4];" \
               : "=r"(x.x), "=r"(x.y), "=r"(x.z), "=r"(x.w)                                \
               : "l"(address)                                                              \
               : "memory")
  if constexpr (cuda::std::is_same_v<T, float>) {
    JAX_EXT_LOAD_SUM(".v4.f32");
  } else if constexpr (cuda::std::is_same_v<T, __nv_bfloat16>) {
    JAX_EXT_LOAD_SUM(".acc::f32.v4.bf16x2");
  } else {
    static_assert(cuda::std::is_same_v<T, __half>, "the switch adds f32, bf16 and f16");
    JAX_EXT_LOAD_SUM(".acc::f32.v4.f16x2");
  }
#undef JAX_EXT_LOAD_SUM
  Vector<T> sums;
  memcpy(&sums, &x, sizeof x);
  return sums;
}

// Writes the same bits on every rank.
template <typename T>
__device__ __forceinline__ void multimem_store(T* address, const Vector<T>& values) {
  uint4 x;
  memcpy(&x, &values, sizeof x);
  asm volatile("multimem.st.relaxed.sys.global.v4.f32 [%0], {%1, %2, %3, %4};" ::"l"(address),
               "r"(x.x), "r"(x.y), "r"(x.z), "r"(x.w)
               : "memory");
}

// Within a kernel, it goes between accesses to one place through multimem() and through on().
__device__ __forceinline__ void fence_multimem() {
  asm volatile("fence.proxy.alias;" ::: "memory");
}

}  // namespace jax_ext
