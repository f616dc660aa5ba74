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
  __device__ __forceinline__ void start() {
#pragma unroll
    for (const T*& source : sources) asm("" : "+l"(source));  // Or it is worked out for each load.
    read(next, 0), leave(-1);
  }

  __device__ __forceinline__ float at(int i, int step) const {
    return __uint_as_float(__shfl_sync(~0u, now[i], step, 4) << 8 * (4 - sizeof(T)));
  }

  __device__ __forceinline__ void leave(int step) {
    if (~step & 3) return;
    // ptxas would load first, and then wait for that to move the result. So the loads depend on
    // the moves, through a zero that it does not know.
    uint32_t zero = threadIdx.y;
#pragma unroll
    for (int i = 0; i < kCount; ++i) now[i] = next[i] + zero, zero &= now[i];
    read(next, step + 5 + zero);
  }

  __device__ __forceinline__ void read(uint32_t* to, int step) const {
    const int mine = min(step + int(threadIdx.x % 4), steps - 1) * stride;
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if constexpr (sizeof(T) == 2) {
        asm("ld.global.nc.u16 %0, [%1];" : "=r"(to[i]) : "l"(sources[i] + mine));
      } else {
        // A row's later scales then wait in L2.
        asm("ld.global.nc.L2::256B.u32 %0, [%1];" : "=r"(to[i]) : "l"(sources[i] + mine));
      }
    }
  }

  int steps, stride;
  const T* sources[kCount];
  uint32_t now[kCount], next[kCount];  // Words, as converting one would wait for it.
};

// One of a thread's two rows. Those past the edge take the last one's scales.
__device__ __forceinline__ int row_for_scales(const Work& work, int which) {
  const int mine = threadIdx.x / 32 * kWarpRows + threadIdx.x % 32 / 4 + 8 * which;
  return work.row + min(mine, work.rows - 1);
}

// The columns that are multiplied at once. Their accumulator must fit beside the sums.
template <typename Config>
constexpr int kPartColumns = Config::kTileN > 192 ? kBlock : Config::kTileN;

// `scales.prepare(part, step, stage, sums)` gives a function that adds a product to that part's
// sums.
template <typename Config>
__device__ __forceinline__ void add_blocks(Accumulator<Config::kTileN>& sum,
                                           Consumer<Config>& consumer, auto scales, int steps) {
  constexpr int kWidth = kPartColumns<Config>, kParts = Config::kTileN / kWidth;
  Accumulator<kWidth> part;
  bool is_loaded = false;
#pragma unroll 1
  for (int step = 0; step < steps; ++step) {
    if (!is_loaded) consumer.await_stage();
    const int stage = consumer.next_stage();
#pragma unroll
    for (int p = 0; p < kParts; ++p) {
      consumer.start_mma(part, stage, false, p * kWidth);
      // All that can be is done before the wait: what follows it delays the next product.
      float* sums = sum.values + p * part.kCount;
      const auto add = scales.prepare(p, step, stage, sums);
      if (p == kParts - 1) is_loaded = consumer.has_following_stage();
      wgmma_wait<0>(part);
      if (p == kParts - 1) __syncwarp(), consumer.leave_stage();
      add(part.values);
    }
  }
}

// The same for a narrow tile, whose steps are mostly the latency of a product. The next one runs
// while the last is scaled, but none across the loop's end, where ptxas would serialise them all.
template <typename Config>
__device__ __forceinline__ void add_blocks_in_turns(Accumulator<Config::kTileN>& sum,
                                                    Consumer<Config>& consumer, auto scales,
                                                    int steps) {
  Accumulator<Config::kTileN> products[2];
  int stages[2], step = 0;
  auto begin = [&](int turn) JAX_EXT_INLINE {
    consumer.start_mma(products[turn], stages[turn] = consumer.take_stage(), false);
  };
  auto end = [&](int turn, bool is_last) JAX_EXT_INLINE {
    const auto add = scales.prepare(0, step++, stages[turn], sum.values);
    is_last ? wgmma_wait<0>(products[turn]) : wgmma_wait<1>(products[turn]);
    __syncwarp(), consumer.release(stages[turn]);
    add(products[turn].values);
  };
  constexpr int kTurns = 4;
#pragma unroll 1
  while (step + kTurns <= steps) {
    begin(0);
#pragma unroll
    for (int turn = 1; turn < kTurns; ++turn) begin(turn % 2), end(1 - turn % 2, false);
    end(1, true);
  }
#pragma unroll 1
  while (step < steps) begin(0), end(0, true);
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
      if constexpr (Config::kTileM * Config::kTileN <= kPanel * kBlock) {
        add_blocks_in_turns(sum, consumer, Scales(operands, work), work.steps);
      } else {
        add_blocks(sum, consumer, Scales(operands, work), work.steps);
      }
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
