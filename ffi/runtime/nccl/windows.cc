#include "ffi/runtime/nccl/windows.h"

#include <algorithm>
#include <span>

namespace jax_ext {

void SetPlace(SharedLayout& layout, int rank, const Window& window, uint64_t offset) {
  const int at = rank % kMaxRanks;
  layout.addresses[at] = window.bases[rank] ? window.bases[rank] + offset : nullptr;
  layout.windows[at] = window.handle;
  layout.offsets[at] = offset;
}

bool IsSymmetric(const SharedLayout& layout, int ranks) {
  return std::count(layout.windows, layout.windows + ranks, layout.windows[0]) == ranks &&
         std::count(layout.offsets, layout.offsets + ranks, layout.offsets[0]) == ranks;
}

void WindowTable::Trim() {
  if (entries_.size() >= kCapacity) Clear();
}

void WindowTable::Clear() {
  for (; !entries_.empty(); entries_.pop_back()) backend_.deregister_window(entries_.back().window);
}

SharedLayout WindowTable::Share(const Allocation& allocation, void* buffer) {
  auto found = std::ranges::find(entries_, allocation, &Entry::mine);
  uint64_t offset = static_cast<std::byte*>(buffer) - allocation.base;
  auto all = backend_.all_gather({found == entries_.end() ? -1 : found - entries_.begin(), offset});
  auto places = std::span(all).first(size_);

  // A rank that has a window keeps to it, so that its buffer has one address throughout a run.
  auto unregistered = [](const Place& place) { return place.window < 0; };
  if (std::ranges::any_of(places, unregistered)) {
    const Allocation given = found == entries_.end() ? allocation : Allocation{};
    entries_.push_back({given, backend_.register_window(given)});
    for (auto& place : places) {
      if (unregistered(place)) place.window = entries_.size() - 1;
    }
  }

  SharedLayout layout{};
  for (int peer = 0; peer < size_; ++peer) {
    SetPlace(layout, peer, entries_.at(places[peer].window).window, places[peer].offset);
  }
  return layout;
}

}  // namespace jax_ext
