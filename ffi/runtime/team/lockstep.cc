#include "ffi/runtime/team/lockstep.h"

#include <algorithm>
#include <utility>

namespace jax_ext {

void Lockstep::Rank::Together(const std::function<void()>& launch) const {
  lockstep_.Step(ordinal_);
  launch();
  lockstep_.Step(ordinal_);
}

void Lockstep::Join(int ordinal) {
  std::lock_guard lock(mutex_);
  Progress& own = ranks_[ordinal];
  own.steps = own.allowed = 0;
}

void Lockstep::Step(int ordinal) {
  std::unique_lock lock(mutex_);
  if (Progress& own = ranks_[ordinal]; own.steps != kLeft) Reach(own, own.steps + 1, lock);
}

void Lockstep::Finish(int ordinal) {
  std::unique_lock lock(mutex_);
  Progress& own = ranks_[ordinal];
  if (own.steps != kLeft && !std::exchange(own.has_finished_before, true)) {
    Reach(own, kFinished, lock);
  }
}

void Lockstep::Leave(int ordinal) {
  std::lock_guard lock(mutex_);
  ranks_[ordinal].steps = kLeft;
  Release();
}

void Lockstep::Reach(Progress& own, int steps, std::unique_lock<std::mutex>& lock) {
  own.steps = steps;
  Release();
  const Seconds timeout = Timeout();
  if (released_.wait_for(lock, timeout + slack_, [&] { return own.allowed >= steps; })) return;
  Fail("GPU ", Slowest(), " of this process did not arrive within ", timeout.count(),
       " s; check that all ranks are alive and make the same calls, or raise JAX_EXT_TIMEOUT_S");
}

int Lockstep::Slowest() const {
  return std::ranges::min_element(ranks_, {}, [](auto& rank) { return rank.second.steps; })->first;
}

void Lockstep::Release() {
  const int least = ranks_.at(Slowest()).steps;
  for (auto& [_, rank] : ranks_) rank.allowed = std::max(rank.allowed, least);
  released_.notify_all();
}

}  // namespace jax_ext
