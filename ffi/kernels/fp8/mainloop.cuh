// What all products of block-scaled e4m3 operands share. The tensor cores multiply one block of 128
// along K at a time, and the warpgroup scales that and adds it in float32. Meanwhile the other
// warpgroup has the tensor cores.
#pragma once

#include "blocks.h"
#include "jax_ext/gemm/epilogue/staging.cuh"
#include "jax_ext/gemm/run.cuh"

namespace jax_ext::gemm {

// Scales that a thread needs once in each step. The four lanes that share a row each read one of
// four steps, and do so four steps ahead.
template <typename T, int kCount>
struct StepScales {
  __device__ __forceinline__ void start() { read(now, 0), read(next, 4); }

  __device__ __forceinline__ float at(int i, int step) const {
    return __shfl_sync(~0u, float(now[i]), step, 4);
  }

  __device__ __forceinline__ void leave(int step) {
    if (step % 4 < 3) return;
#pragma unroll
    for (int i = 0; i < kCount; ++i) now[i] = next[i];
    read(next, step + 5);
  }

  __device__ __forceinline__ void read(T* to, int step) const {
    const int64_t mine = int64_t{min(step + int(threadIdx.x % 4), steps - 1)} * stride;
#pragma unroll
    for (int i = 0; i < kCount; ++i) to[i] = __ldg(sources[i] + mine);
  }

  int steps, stride;
  const T* sources[kCount];
  T now[kCount], next[kCount];
};

// One of a thread's two rows. Those past the edge take the last one's scales.
__device__ __forceinline__ int row_for_scales(const Work& work, int which) {
  const int mine = threadIdx.x / 32 * kWarpRows + threadIdx.x % 32 / 4 + 8 * which;
  return work.row + min(mine, work.rows - 1);
}

// The columns that are multiplied at once. Their accumulator must fit beside the sums.
template <typename Config>
constexpr int kPartColumns = Config::kTileN > 192 ? kBlock : Config::kTileN;

// `scales.factors(part, step, stage)` gives a function of a value's index in that part.
template <typename Config>
__device__ __forceinline__ void add_blocks(Accumulator<Config::kTileN>& sum,
                                           Consumer<Config>& consumer, auto scales, int steps) {
  constexpr int kWidth = kPartColumns<Config>, kParts = Config::kTileN / kWidth;
  Accumulator<kWidth> part;
  bool is_loaded = false;
#ifdef X_PING
  if (consumer.warpgroup() == 1) asm volatile("bar.arrive 2, 256;");
#endif
#pragma unroll 1
  for (int step = 0; step < steps; ++step) {
    if (!is_loaded) consumer.await_stage();
    const int stage = consumer.next_stage();
#pragma unroll
    for (int p = 0; p < kParts; ++p) {
#ifdef X_PING
      asm volatile("bar.sync %0, 256;" ::"r"(2 + consumer.warpgroup()));
#endif
      consumer.start_mma(part, stage, false, p * kWidth);
#ifdef X_PING
      asm volatile("bar.arrive %0, 256;" ::"r"(3 - consumer.warpgroup()));
#endif
      // All that can be is done before the wait: what follows it delays the next product.
      const auto factor = scales.factors(p, step, stage);
#ifndef X_NO_PEEK
      if (p == kParts - 1) is_loaded = consumer.has_following_stage();
#endif
      wgmma_wait<0>(part);
      if (p == kParts - 1) __syncwarp(), consumer.leave_stage();
#pragma unroll
      for (int i = 0; i < part.kCount; ++i) {
        sum.values[p * part.kCount + i] += factor(i) * part.values[i];
      }
    }
  }
#ifdef X_PING
  if (consumer.warpgroup() == 0) asm volatile("bar.sync 2, 256;");
#endif
}

// The base of a main loop whose `Scales` are made of its operands and a tile.
template <typename Config, typename Operands, typename Scales>
struct BlockScaled {
  // Two accumulators leave no registers for an epilogue with steps.
  template <bool kUnroll, typename... Hooks>
  __device__ __forceinline__ void multiply(Consumer<Config>& consumer, const Work& work,
                                           Interleaved<0, kUnroll, Hooks...> epilogue,
                                           auto use) const {
    epilogue.after();
    Accumulator<Config::kTileN> sum{};
    if (work.rows > consumer.warpgroup() * kPanel) {
      add_blocks(sum, consumer, Scales(operands, work), work.steps);
    } else {
      for (int step = 0; step < work.steps; ++step) {
        consumer.await_stage();
        // No lane may still wait for the stage when it is given back.
        __syncwarp();
        consumer.leave_stage();
      }
    }
    use(sum);
  }

  const Operands& operands;
};

}  // namespace jax_ext::gemm
