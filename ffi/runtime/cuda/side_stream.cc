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
  started.event.Record(stream);
  started.event.Hold(stream_);
  launch(stream_);
  started.event.Record(stream_);
  // The newest is found first, since a run that failed may have left one with the same buffers.
  running_.splice(running_.begin(), spare_, spare_.begin());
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

// They stay in the list, since some may belong to another thread's run.
void SideStream::AwaitRest(CUstream stream) {
  std::lock_guard lock(mutex_);
  for (const Started& started : running_) started.event.Hold(stream);
}

}  // namespace jax_ext
