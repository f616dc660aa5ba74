#include "ffi/runtime/runtime.h"

#include <algorithm>
#include <utility>

#include "ffi/runtime/base/cleaner.h"

namespace jax_ext {

Runtime::Token Runtime::Source::Acquire() {
  std::lock_guard lock(mutex_);
  if (Token token = current_.lock()) return token;
  if (!running_) {
    freed_ = std::make_shared<std::promise<void>>();
    running_ = new Runtime(std::exchange(latest_freed_, freed_->get_future()));
  }
  ++owners_;
  Token token(running_, [this](Runtime*) { Release(); });
  current_ = token;
  return token;
}

void Runtime::Source::Release() {
  std::lock_guard lock(mutex_);
  if (--owners_ || !running_->LeaveGroups()) return;
  cleaner::Post([runtime = std::exchange(running_, nullptr), freed = freed_] {
    delete runtime;
    freed->set_value();
  });
}

bool Runtime::LeaveGroups() {
  std::lock_guard lock(mutex_);
  return std::ranges::all_of(teams_, [](auto& entry) { return entry.second.Leave(); });
}

Runtime::Token Runtime::Acquire() {
  // Never destroyed: XLA's threads may still run while the process exits.
  static auto& source = *new Source;
  return source.Acquire();
}

Device& Runtime::GetDevice(int ordinal) {
  std::lock_guard lock(mutex_);
  return devices_.try_emplace(ordinal, ordinal).first->second;
}

Team& Runtime::GetTeam(Device& device, ncclComm_t comm) {
  Group& group = Group::Get(device, comm);
  // The previous runtime may still be using the communicator, which takes one thread at a time.
  if (previous_freed_.valid() && previous_freed_.wait_for(Timeout()) != std::future_status::ready) {
    Fail("the previous runtime was not freed within JAX_EXT_TIMEOUT_S, as the GPU is still busy");
  }
  std::lock_guard lock(mutex_);
  return teams_.try_emplace(&group, device, group, heap_index_).first->second;
}

Heap& Runtime::GetHeap(uint64_t number, const std::vector<int>& ordinals) {
  auto new_segment = std::bind_front(&Runtime::NewSegment, this, ordinals);
  std::lock_guard lock(mutex_);
  return heaps_.try_emplace(number, std::move(new_segment)).first->second;
}

std::shared_ptr<Segment> Runtime::NewSegment(const std::vector<int>& ordinals, uint64_t tag,
                                             size_t size) {
  std::shared_ptr<Segment> segment(new Segment{tag, size, {}}, [this](Segment* segment) {
    cleaner::Post([=, this] { Free(segment); });
  });
  for (int ordinal : ordinals) {
    const Memory& shard = segment->shards.emplace_back(FindDevice(ordinal), Memory::kShareable,
                                                       size, counters.bytes_held);
    heap_index_.Add({shard.data(), size, tag});
  }
  return segment;
}

void Runtime::Free(Segment* segment) {
  heap_index_.Remove(segment->tag);
  std::vector<Team*> teams;
  {
    std::lock_guard lock(mutex_);
    for (auto& [_, team] : teams_) teams.push_back(&team);
  }
  for (Team* team : teams) team->ForgetSegment(segment->tag);
  delete segment;
}

}  // namespace jax_ext
