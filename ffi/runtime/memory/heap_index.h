// Tells whether an address lies in a symmetric heap.
#pragma once

#include <map>
#include <mutex>
#include <optional>

#include "ffi/runtime/nccl/windows.h"

namespace jax_ext {

// An allocation's id is its segment's tag.
class HeapIndex {
 public:
  void Add(const Allocation& shard) {
    std::lock_guard lock(mutex_);
    by_end_[shard.base + shard.size] = shard;
  }

  void Remove(uint64_t tag) {
    std::lock_guard lock(mutex_);
    std::erase_if(by_end_, [&](const auto& entry) { return entry.second.id == tag; });
  }

  std::optional<Allocation> Find(void* address) const {
    std::lock_guard lock(mutex_);
    auto next = by_end_.upper_bound(address);
    if (next == by_end_.end() || address < next->second.base) return std::nullopt;
    return next->second;
  }

 private:
  mutable std::mutex mutex_;
  std::map<void*, Allocation> by_end_;
};

}  // namespace jax_ext
