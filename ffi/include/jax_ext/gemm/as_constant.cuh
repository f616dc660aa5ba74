#pragma once

namespace jax_ext::gemm {

template <int kValue>
struct Constant {
  static constexpr int value = kValue;
};

// Calls `use(Constant<value>())`, for a value from kLeast to kMost.
template <int kLeast, int kMost, typename Use>
__device__ __forceinline__ void as_constant(int value, Use use) {
  constexpr int kMiddle = (kLeast + kMost) / 2;
  if constexpr (kLeast == kMost) {
    use(Constant<kLeast>());
  } else if (value > kMiddle) {
    as_constant<kMiddle + 1, kMost>(value, use);
  } else {
    as_constant<kLeast, kMiddle>(value, use);
  }
}

}  // namespace jax_ext::gemm
