// What a GEMM knows at compile time.
#pragma once

#include "jax_ext/hopper.cuh"

namespace jax_ext::gemm {

// A block's tile is kTileM x kTileN. A cluster is kClusterM x kClusterN tiles, or one tile whose
// contraction is split kSplitK ways. With kStreamK, clusters share the last tiles. A tensor map has
// kOuter dimensions before its matrix's two. With kGathers, the rows of A are gathered.
template <typename In_, int kTileM_, int kTileN_, int kClusterM_, int kClusterN_, int kSplitK_,
          bool kStreamK_, int kStages_, int kSharedBytes_, int kOuter_, bool kPlainStack_,
          bool kKMajorA, bool kKMajorB, bool kReadOnceA, bool kReadOnceB, bool kGathers_>
struct Config {
  using In = In_;
  static constexpr int kTileM = kTileM_, kTileN = kTileN_;
  static constexpr int kClusterM = kClusterM_, kClusterN = kClusterN_, kSplitK = kSplitK_;
  static constexpr bool kStreamK = kStreamK_;
  static constexpr int kStages = kStages_, kSharedBytes = kSharedBytes_, kOuter = kOuter_;
  // Each array has all of the stack or none of it, and no products are added up.
  static constexpr bool kPlainStack = kPlainStack_;
  static constexpr Major kMajorA = kKMajorA ? Major::kK : Major::kMN;
  static constexpr Major kMajorB = kKMajorB ? Major::kK : Major::kMN;
  static constexpr Evict kEvictA = kReadOnceA ? Evict::kFirst : Evict::kNormal;
  static constexpr Evict kEvictB = kReadOnceB ? Evict::kFirst : Evict::kNormal;

  static constexpr bool kGathers = kGathers_;
  static constexpr int kGatherWarps = kGathers ? 2 : 0;
  static constexpr int kConsumers = kTileM / 64;  // Warpgroups. One more loads.
  static constexpr int kThreads = 128 * (kConsumers + 1);
  static constexpr int kClusterBlocks = kClusterM * kClusterN * kSplitK;
  static constexpr int kProducerRegisters = 40;  // Of each thread of the warpgroup that loads.
  // Of a row of B in shared memory, which is narrower than a panel only if the tile is.
  static constexpr int kSwizzleB = kKMajorB || kTileN >= 64 ? 128 : 2 * kTileN;
  static_assert(kSplitK == 1 || (kClusterM * kClusterN == 1 && !kStreamK));
  static_assert(kTileN >= 64 || kClusterM == 1);
};

}  // namespace jax_ext::gemm

// The Config in the constants of a launch from jax_ext/_gemm/launch.py, whose names start with
// GEMM.
#define JAX_EXT_GEMM_CONFIG                                                                        \
  ::jax_ext::gemm::Config<GEMM_IN, GEMM_TILE_M, GEMM_TILE_N, GEMM_CLUSTER_M, GEMM_CLUSTER_N,       \
                          GEMM_SPLIT_K, GEMM_STREAM_K, GEMM_STAGES, GEMM_SHARED_BYTES, GEMM_OUTER, \
                          GEMM_PLAIN_STACK, GEMM_K_MAJOR_A, GEMM_K_MAJOR_B, GEMM_READ_ONCE_A,      \
                          GEMM_READ_ONCE_B, GEMM_GATHERS>
