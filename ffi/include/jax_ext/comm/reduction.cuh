// Reduces elements in 32 bits, and always in rank order.
#pragma once

#include "jax_ext/abi/workspace_layout.h"

enum { kSum, kMax, kMin, kMean };

constexpr bool kAdds = OPERATION == kSum || OPERATION == kMean;

// A mean's terms are scaled by a power of two, which is exact, so that their sum cannot overflow.
constexpr float kMeanScale = RANKS <= 2 ? 0.5f : RANKS <= 4 ? 0.25f : 0.125f;

// Swaps a float's bits with an integer that has its order.
__device__ __forceinline__ int ordered(int bits) { return bits < 0 ? bits ^ 0x7fffffff : bits; }

template <typename Element>
constexpr bool kIsFloat = true;
template <>
constexpr bool kIsFloat<int> = false;
template <>
constexpr bool kIsFloat<unsigned> = false;

// Floats are compared as integers, so that NaN wins and -0 is below +0, on NCCL's host API too.
// Integers are added without a sign, where overflow is defined to wrap.
template <typename Element>
__device__ __forceinline__ auto widen(Element value) {
  if constexpr (!kIsFloat<Element> && kAdds) {
    return unsigned(value);
  } else if constexpr (!kIsFloat<Element>) {
    return value;
  } else if constexpr (kAdds) {
    return OPERATION == kMean ? float(value) * kMeanScale : float(value);
  } else {
    const float number = value;
    if (number != number) return int(OPERATION == kMax ? 0x7fffffff : 0x80000000);
    return ordered(__float_as_int(number));
  }
}

template <typename Element>
using Wide = decltype(widen(Element()));

template <typename Element>
__device__ __forceinline__ Element narrow(Wide<Element> value) {
  if constexpr (kIsFloat<Element> && !kAdds) {
    return Element(__int_as_float(ordered(value)));
  } else if constexpr (OPERATION == kMean) {
    return Element(value / (RANKS * kMeanScale));
  } else {
    return Element(value);
  }
}

template <typename Number>
__device__ __forceinline__ Number combine(Number a, Number b) {
  if constexpr (kAdds) {
    return a + b;
  } else {
    return (a > b) == (OPERATION == kMax) ? a : b;
  }
}

template <typename Element = T>
__device__ __forceinline__ jax_ext::detail::Packet reduce(
    const jax_ext::detail::Packet (&parts)[RANKS]) {
  constexpr int kCount = sizeof parts[0] / sizeof(Element);
  Element values[RANKS][kCount], results[kCount];
  memcpy(values, parts, sizeof values);
#pragma unroll
  for (int element = 0; element < kCount; ++element) {
    auto total = widen(values[0][element]);
#pragma unroll
    for (int rank = 1; rank < RANKS; ++rank) total = combine(total, widen(values[rank][element]));
    results[element] = narrow<Element>(total);
  }
  jax_ext::detail::Packet packet;
  memcpy(&packet, results, sizeof packet);
  return packet;
}
