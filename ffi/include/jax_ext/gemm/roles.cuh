// Divides a block's warps between loading and multiplying.
#pragma once

#include "jax_ext/gemm/mainloop.cuh"

namespace jax_ext::gemm {

// The body of a kernel of kConsumers + 1 warpgroups. One thread calls `prepare()` before the rest
// start; of its writes, only Mbarrier::init is sure to reach them. The last warpgroup's warps then
// call `produce(0 to 3)`, and the others `consume(warp)`. `kProducerRegisters` is what each thread
// of that last warpgroup keeps.
template <typename Config, int kProducerRegisters = 40, typename Prepare, typename Produce,
          typename Consume>
__device__ __forceinline__ void take_roles(typename Pipeline<Config>::Barriers& barriers,
                                           Prepare prepare, Produce produce, Consume consume) {
  constexpr int kConsumers = Pipeline<Config>::kConsumers;
  // The shuffle tells the compiler that the value is uniform, which keeps it out of vector code.
  const int warp = __shfl_sync(~0u, threadIdx.x / 32, 0);

  if (threadIdx.x < Config::kStages) barriers.init(threadIdx.x);
  if (threadIdx.x == 32) prepare();
  if constexpr (Pipeline<Config>::kPartners > 1) {
    cluster_sync_relaxed();
  } else {
    __syncthreads();
  }

  // Three warpgroups get 168 registers a thread; the consumers need the producer's spare ones.
  if (warp >= 4 * kConsumers) {
    if constexpr (kConsumers == 2) shrink_registers<kProducerRegisters>();
    produce(warp - 4 * kConsumers);
  } else {
    if constexpr (kConsumers == 2) grow_registers<(3 * 168 - kProducerRegisters) / 16 * 8>();
    consume(warp);
  }
}

// A barrier for `kThreads` consumer threads. Those in use at once need different `id`s, from 1.
template <int kThreads>
__device__ __forceinline__ void sync_consumers(int id) {
  asm volatile("bar.sync %0, %1;" ::"r"(id), "n"(kThreads) : "memory");
}

}  // namespace jax_ext::gemm
