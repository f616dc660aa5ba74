// The dense product's parameters and main loop. jax_ext/_gemm/dense.py is the host's side.
#pragma once

#include "jax_ext/gemm/scheduler/dense.cuh"
#include "jax_ext/gemm/scheduler/split_k.cuh"
#include "jax_ext/gemm/scheduler/stream_k.cuh"

namespace jax_ext::gemm {

// The base of a main loop that multiplies whole tiles, however it loads them.
template <typename Config>
struct WholeTiles {
  __device__ __forceinline__ void multiply(Consumer<Config>& consumer, const Work& work,
                                           auto interleaved, auto use) const {
    Accumulator<Config::kTileN> sum;
    auto start = [&](int stage, int step)
                     JAX_EXT_INLINE { consumer.start_mma(sum, stage, step > 0); };
    consumer.multiply(sum, work.steps, start, interleaved);
    use(sum);
  }
};

// Take it as a `const __grid_constant__` parameter.
template <typename Config>
struct Dense {
  TensorMap a, b;
  DenseTiles tiles;
  // Over the result's stack, and within that the products that add up to one of its matrices.
  Stack<Config> stack_of_a, stack_of_b;
  Divisor steps_a_product;
  int summed, step_bytes;
  SharedTiles shared;
};

template <typename Config>
struct DenseMainloop : WholeTiles<Config> {
  __device__ __forceinline__ explicit DenseMainloop(const Dense<Config>& product)
      : product(product) {}

  __device__ __forceinline__ void prepare() const {
    tma_prefetch(product.a), tma_prefetch(product.b);
  }

  __device__ __forceinline__ auto loader(const Work& work) const {
    const Dense<Config>& p = product;
    constexpr bool kMaySum = !Config::kPlainStack;
    int index = work.batch, k = work.first_step;
    if constexpr (kMaySum) {
      index = index * p.summed + p.steps_a_product.quotient(k);
      k = p.steps_a_product.remainder(k);
    }
    Outer<Config::kOuter> of_a = p.stack_of_a[index], of_b = p.stack_of_b[index];
    return [=, &p](Producer<Config>& producer, int) mutable {
      if (kMaySum && k == p.steps_a_product.value) {
        k = 0, ++index;
        of_a = p.stack_of_a[index], of_b = p.stack_of_b[index];
      }
      producer.load_step(p.step_bytes, {p.a, of_a, work.row, k * kPanel},
                         {p.b, of_b, work.column, k * kPanel});
      ++k;
    };
  }

  const Dense<Config>& product;
};

template <typename Config>
__device__ __forceinline__ auto dense_scheduler(const DenseTiles& tiles,
                                                const SharedTiles& shared) {
  if constexpr (Config::kStreamK) {
    return StreamKScheduler<Config>(tiles, shared);
  } else if constexpr (Config::kSplitK > 1) {
    return SplitKScheduler<Config>(tiles);
  } else {
    return DenseScheduler<Config>(tiles);
  }
}

template <typename Config, typename Epilogue>
__device__ __forceinline__ void run(const Dense<Config>& product, Epilogue epilogue) {
  run<Config>(dense_scheduler<Config>(product.tiles, product.shared),
              DenseMainloop<Config>(product), epilogue);
}

}  // namespace jax_ext::gemm
