// Follows how NCCL places a communicator's windows, to know beforehand whether another fits. NCCL
// has one range as large as a GPU's memory, and gives each window the first gap that holds the
// largest rank's size. Its own refusal would leave a non-blocking communicator unusable.
#pragma once

#include <cstddef>
#include <map>
#include <optional>

namespace jax_ext {

class WindowSpace {
 public:
  static constexpr size_t kGranule = 2 << 20;

  explicit WindowSpace(size_t capacity) : capacity_(capacity) {}

  size_t capacity() const { return capacity_; }

  std::optional<size_t> FindGap(size_t size) const {
    size_t start = 0;
    for (auto [offset, taken] : sizes_) {
      if (offset - start >= size) break;
      start = offset + taken;
    }
    return start + size <= capacity_ ? std::optional(start) : std::nullopt;
  }

  void Take(size_t offset, size_t size) {
    sizes_[offset] = (size + kGranule - 1) / kGranule * kGranule;
  }
  void Give(size_t offset) { sizes_.erase(offset); }

 private:
  size_t capacity_;
  std::map<size_t, size_t> sizes_;  // By offset.
};

}  // namespace jax_ext
