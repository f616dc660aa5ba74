#include "ffi/runtime/cuda/side_stream.h"

#include <algorithm>

namespace jax_ext {
namespace {

std::vector<void*> AsSet(std::span<void* const> buffers) {
  std::vector set(buffers.begin(), buffers.end());
  std::ranges::sort(set);
  set.erase(std::ranges::unique(set).begin(), set.end());
  return set;
}

}  // namespace

void SideStream::Start(CUstream stream, std::span<void* const> buffers,
                       const std::function<void(CUstream)>& launch) {
  std::lock_guard lock(mutex_);
  if (spare_.empty()) spare_.emplace_back();
  Started& started = spare_.front();
  started.buffers = AsSet(buffers);
  started.thread = std::this_thread::get_id(), started.number = starts_++;
  started.event.Record(stream);
  started.event.Hold(stream_);
  running_.splice(running_.begin(), spare_, spare_.begin());
  try {
    launch(stream_);
  } catch (...) {
    started.event.Record(stream_);  // Some of it may be under way.
    throw;
  }
  started.event.Record(stream_);
}

void SideStream::Await(CUstream stream, std::span<void* const> buffers) {
  std::lock_guard lock(mutex_);
  auto found = std::ranges::find(running_, AsSet(buffers), &Started::buffers);
  if (found == running_.end()) {
    Fail("XLA moved one of its buffers while it ran; please report this, and meanwhile trace ",
         "within collective_tuning(overlap_blocks=0)");
  }
  found->event.Hold(stream);
  spare_.splice(spare_.begin(), running_, found);
}

void SideStream::AwaitRest(CUstream stream, uint64_t since) {
  std::lock_guard lock(mutex_);
  std::erase_if(running_, [&](const Started& started) {
    if (started.thread != std::this_thread::get_id() || started.number < since) return false;
    started.event.Hold(stream);
    return true;
  });
}

}  // namespace jax_ext
