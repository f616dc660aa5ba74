#pragma once

#include "jax_ext/sm90/cluster.cuh"
#include "jax_ext/sm90/fault.cuh"

#ifndef JAX_EXT_TIMEOUT_S
#define JAX_EXT_TIMEOUT_S 600
#endif
// For a kernel whose waits depend on one for a peer, which should time out first and say why.
#ifndef JAX_EXT_MBARRIER_GRACE_S
#define JAX_EXT_MBARRIER_GRACE_S 0
#endif

namespace jax_ext {

// A barrier in shared memory. A phase ends when all its arrivals and expected bytes have come.
class Mbarrier {
 public:
  // One thread calls this; then __syncthreads(), or a cluster barrier if other blocks use it.
  __device__ __forceinline__ void init(uint32_t arrivals) { init_unfenced(arrivals), fence_init(); }

  // The two halves of `init`, so that several barriers can share the second.
  __device__ __forceinline__ void init_unfenced(uint32_t arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals)
                 : "memory");
  }
  static __device__ __forceinline__ void fence_init() {
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
    fence_async_proxy();
  }

  __device__ __forceinline__ void arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory");
  }

  // Arrives, and makes the phase also wait for `bytes` from TMA loads.
  __device__ __forceinline__ void arrive_expecting(uint32_t bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()),
                 "r"(bytes)
                 : "memory");
  }

  // Arrives at this barrier's twin in block `rank` of the cluster. It suits "I have finished
  // reading": it does not publish this thread's writes to that block.
  __device__ __forceinline__ void arrive_at(int rank) {
    asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(cluster_address(this, rank))
                 : "memory");
  }

  // Sends 16 bytes to a `cluster_address` in block `rank`. This barrier's twin there receives them.
  template <typename T>
  __device__ __forceinline__ void store_at(int rank, uint32_t to, const T& value) {
    const uint4 words = __builtin_bit_cast(uint4, value);
    asm volatile(
        "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.b32 "
        "[%0], {%2, %3, %4, %5}, [%1];" ::"r"(to),
        "r"(cluster_address(this, rank)), "r"(words.x), "r"(words.y), "r"(words.z), "r"(words.w)
        : "memory");
  }

  // Waits for the end of a phase: parity 0 for the first, 1 for the second, and so on in turn.
  // After JAX_EXT_TIMEOUT_S seconds it ends the kernel with an error that says so.
  __device__ __forceinline__ void wait(uint32_t parity) {
    if (try_wait(parity)) [[likely]]
      return;
    const uint64_t deadline =
        detail::nanoseconds() +
        static_cast<uint64_t>((JAX_EXT_TIMEOUT_S + JAX_EXT_MBARRIER_GRACE_S) * 1e9);
    while (!try_wait(parity)) {
      if (detail::nanoseconds() > deadline) [[unlikely]]
        detail::end_kernel<detail::FaultMessage::kLateMbarrier>();
    }
  }

  // Whether `wait` would return at once. If so, this stands for it.
  __device__ __forceinline__ bool has_ended(uint32_t parity) {
    uint32_t done;
    asm volatile(
        "{ .reg .pred done;\n"
        "  mbarrier.test_wait.parity.shared::cta.b64 done, [%1], %2;\n"
        "  selp.u32 %0, 1, 0, done; }"
        : "=r"(done)
        : "r"(address()), "r"(parity)
        : "memory");
    return done;
  }

  __device__ __forceinline__ uint32_t address() const { return shared_address(this); }

 private:
  __device__ __forceinline__ bool try_wait(uint32_t parity) {
    uint32_t done;
    asm volatile(
        "{ .reg .pred done;\n"
        "  mbarrier.try_wait.parity.shared::cta.b64 done, [%1], %2;\n"
        "  selp.u32 %0, 1, 0, done; }"
        : "=r"(done)
        : "r"(address()), "r"(parity)
        : "memory");
    return done;
  }

  uint64_t state_;
};

}  // namespace jax_ext
