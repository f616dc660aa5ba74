// Reduces elements of type T in 32 bits, and always in rank order.
#pragma once

#include "jax_ext/abi/workspace_layout.h"

enum { kSum, kMax, kMin, kMean };

constexpr bool kAdds = OPERATION == kSum || OPERATION == kMean;

// Floats are compared as integers, so that NaN wins and -0 is below +0, on NCCL's host API too.
constexpr bool kComparesFloats = IS_FLOAT && !kAdds;

// A mean's terms are scaled by a power of two, which is exact, so that their sum cannot overflow.
constexpr float kMeanScale = RANKS <= 2 ? 0.5f : RANKS <= 4 ? 0.25f : 0.125f;

// Swaps a float's bits with an integer that has its order.
__device__ __forceinline__ int ordered(int bits) { return bits < 0 ? bits ^ 0x7fffffff : bits; }

__device__ __forceinline__ Wide widen(T value) {
  if constexpr (kComparesFloats) {
    const float number = value;
    if (number != number) return OPERATION == kMax ? 0x7fffffff : 0x80000000;
    return ordered(__float_as_int(number));
  } else if constexpr (OPERATION == kMean) {
    return float(value) * kMeanScale;
  } else {
    return Wide(value);
  }
}

__device__ __forceinline__ T narrow(Wide value) {
  if constexpr (kComparesFloats) {
    return T(__int_as_float(ordered(value)));
  } else if constexpr (OPERATION == kMean) {
    return T(value / (RANKS * kMeanScale));
  } else {
    return T(value);
  }
}

__device__ __forceinline__ Wide combine(Wide a, Wide b) {
  if constexpr (kAdds) {
    return a + b;
  } else {
    return (a > b) == (OPERATION == kMax) ? a : b;
  }
}

__device__ __forceinline__ jax_ext::detail::Packet reduce(
    const jax_ext::detail::Packet (&parts)[RANKS]) {
  constexpr int kCount = sizeof parts[0] / sizeof(T);
  T values[RANKS][kCount], results[kCount];
  memcpy(values, parts, sizeof values);
#pragma unroll
  for (int element = 0; element < kCount; ++element) {
    Wide total = widen(values[0][element]);
#pragma unroll
    for (int rank = 1; rank < RANKS; ++rank) total = combine(total, widen(values[rank][element]));
    results[element] = narrow(total);
  }
  jax_ext::detail::Packet packet;
  memcpy(&packet, results, sizeof packet);
  return packet;
}
