// activation(gate) * up, on pieces of eight 16-bit values.
#pragma once

#include "jax_ext/gemm/epilogue/staging.cuh"

namespace jax_ext::gemm {

// In the order of jax_ext/_ops/ragged_dot/launch.py.
enum class Activation { kNone, kSilu, kGelu, kRelu };

template <Activation kActivation>
__device__ __forceinline__ float activate(float x) {
  if constexpr (kActivation == Activation::kRelu) return x < 0 ? 0 : x;
  // The tanh form of GELU is x * sigmoid(2u). Hardware tanh has too few bits for the negative tail.
  const float slope = kActivation == Activation::kGelu ? 1.5957691f + 0.07135482f * x * x : 1;
  return __fdividef(x, 1 + __expf(-slope * x));
}

template <Activation kActivation, typename T>
__device__ __forceinline__ uint4 gated(uint4 gate, uint4 up) {
  struct Pair {
    T low, high;
  };
  auto word = [](uint32_t gates, uint32_t ups) {
    const Pair &g = reinterpret_cast<const Pair&>(gates), &u = reinterpret_cast<const Pair&>(ups);
    return round_pair<T>(activate<kActivation>(float(g.low)) * float(u.low),
                         activate<kActivation>(float(g.high)) * float(u.high));
  };
  return {word(gate.x, up.x), word(gate.y, up.y), word(gate.z, up.z), word(gate.w, up.w)};
}

}  // namespace jax_ext::gemm
