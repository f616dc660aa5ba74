#include "ffi/runtime/windows.h"

#include <algorithm>
#include <span>

namespace jax_ext {

void WindowTable::Trim() {
  if (entries_.size() < kCapacity) return;
  for (; !entries_.empty(); entries_.pop_back()) backend_.deregister_window(entries_.back().window);
}

SharedLayout WindowTable::Share(const Allocation& allocation, void* buffer) {
  auto found = std::ranges::find(entries_, allocation, &Entry::mine);
  uint64_t offset = static_cast<std::byte*>(buffer) - allocation.base;
  auto notes = backend_.all_gather(found == entries_.end() ? -1 : found - entries_.begin(), offset);

  auto unregistered = [](const HostExchange::Note& note) { return note.window < 0; };
  if (std::ranges::any_of(std::span(notes).first(size_), unregistered)) {
    entries_.push_back({allocation, backend_.register_window(allocation)});
    for (auto& note : notes) note.window = entries_.size() - 1;
  }

  SharedLayout layout{entries_.at(notes[rank_].window).window.handle, offset, {}};
  for (int peer = 0; peer < size_; ++peer) {
    layout.peers[peer] = entries_.at(notes[peer].window).window.bases[peer] + notes[peer].offset;
  }
  // The window maps our own memory a second time. Keep to the address that XLA's kernels use.
  layout.peers[rank_] = buffer;
  return layout;
}

}  // namespace jax_ext
