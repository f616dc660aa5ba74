// How logits.cu stores a chunk's logits for gradient.cu, by the largest of each partial.
//
// With EXPONENTIALS, they are exp(logit - base_of(largest)) in bf16. Otherwise they are distances
// below the largest in fp16, so that those that count lose few bits.
#pragma once

// A row whose partials all have the base 0 needs no further pass.
__device__ __forceinline__ float base_of(float largest) {
  return fabsf(largest) <= MODERATE ? 0 : largest;
}
