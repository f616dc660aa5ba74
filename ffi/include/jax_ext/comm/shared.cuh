// Buffers that every rank of a team can reach. Touch a peer's only between two barriers: before
// the first it may not be ready, and after the last its owner may reuse it.
#pragma once

#include <stdint.h>

#include "jax_ext/abi/team_layout.h"

struct ncclWindow_vidmem;

namespace jax_ext {

struct TensorMap;

template <typename T>
class Shared {
 public:
  // The buffer of `rank`, which may be this one. Null unless `team.reaches(rank)`.
  __device__ __forceinline__ T* on(int rank) const {
    return static_cast<T*>(read(page(rank).addresses[place(rank)]));
  }

  // The same place, as NCCL's device API names it. Both may differ from rank to rank.
  __device__ __forceinline__ ncclWindow_vidmem* window(int rank) const {
    return static_cast<ncclWindow_vidmem*>(read(page(rank).windows[place(rank)]));
  }
  __device__ __forceinline__ size_t offset(int rank) const {
    return page(rank).offsets[place(rank)];
  }

  // The address for multimem instructions. It is null, on all ranks alike, if the hardware has
  // none or the ranks' buffers are not at one offset in one window. With multimem=True in
  // Python, either is an error before the kernel starts.
  __device__ __forceinline__ T* multimem() const {
    asm volatile("// jax_ext multimem");  // Lowering looks for this, and only then asks NCCL.
    return static_cast<T*>(read(layout_->multimem));
  }

 private:
  __device__ __forceinline__ const detail::SharedLayout& page(unsigned rank) const {
    return layout_[rank / detail::kMaxRanks];
  }
  static __device__ __forceinline__ unsigned place(unsigned rank) {
    return rank % detail::kMaxRanks;
  }

  // Not volatile, so the compiler may hoist it out of a loop.
  static __device__ __forceinline__ void* read(void* const& entry) {
    void* pointer;
    asm("ld.global.nc.u64 %0, [%1];" : "=l"(pointer) : "l"(&entry));
    return pointer;
  }

  const detail::SharedLayout* layout_;
};

// One tensor map for each rank's buffer.
class SharedTensorMap {
 public:
  // The thread that issues the copies calls this, best once for all of them.
  __device__ __forceinline__ const TensorMap& on(int rank) const {
    const auto* map = reinterpret_cast<const TensorMap*>(maps_[rank]);
    // The host rewrites a map when its buffer moves, and TMA may have cached the old one.
    asm volatile("fence.proxy.tensormap::generic.acquire.sys [%0], 128;" ::"l"(map) : "memory");
    return *map;
  }

 private:
  const char (*maps_)[128];
};

}  // namespace jax_ext
