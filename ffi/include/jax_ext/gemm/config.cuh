// The base of each kernel's Config, from the constants that `launch` defines in Python.
#pragma once

#include "jax_ext/hopper.cuh"

namespace jax_ext::gemm {

struct Tiling {
  using In = IN;
  static constexpr int kTileM = TILE_M, kTileN = TILE_N, kStages = STAGES;
  static constexpr int kClusterM = CLUSTER_M, kClusterN = CLUSTER_N;
  static constexpr Evict kEvictA = Evict::kNormal, kEvictB = Evict::kNormal;
};

}  // namespace jax_ext::gemm
