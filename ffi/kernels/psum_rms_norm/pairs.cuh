// Floats two at a time, which is how the hardware converts and adds 16-bit ones.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

template <typename Element>
struct Pair;

template <>
struct Pair<float> {
  static __device__ __forceinline__ Pair rounded(float2 wide) { return {wide}; }
  __device__ __forceinline__ float2 widened() const { return both; }

  template <typename Other>
  __device__ __forceinline__ void add(Pair<Other> other) {
    both.x += other.widened().x, both.y += other.widened().y;
  }

  float2 both;
};

template <>
struct Pair<__half> {
  static __device__ __forceinline__ Pair rounded(float2 wide) { return {__float22half2_rn(wide)}; }
  __device__ __forceinline__ float2 widened() const { return __half22float2(both); }
  __device__ __forceinline__ void add(Pair other) { both = __hadd2(both, other.both); }

  alignas(4) __half2_raw both;
};

template <>
struct Pair<__nv_bfloat16> {
  static __device__ __forceinline__ Pair rounded(float2 wide) {
    Pair pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair.both) : "f"(wide.y), "f"(wide.x));
    return pair;
  }
  __device__ __forceinline__ float2 widened() const {
    return {__uint_as_float(both << 16), __uint_as_float(both & 0xffff0000)};
  }
  __device__ __forceinline__ void add(Pair other) {
    asm("add.rn.bf16x2 %0, %0, %1;" : "+r"(both) : "r"(other.both));
  }

  unsigned both;
};
