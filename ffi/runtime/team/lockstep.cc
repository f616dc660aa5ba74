#include "ffi/runtime/team/lockstep.h"

#include <algorithm>

#include "ffi/runtime/base/timeout.h"

namespace jax_ext {

Lockstep::Rank::~Rank() {
  if (lockstep_) lockstep_->Leave(ordinal_);
}

void Lockstep::Rank::Together(const std::function<void()>& launch) const {
  if (lockstep_) lockstep_->Step(ordinal_);
  launch();
  if (lockstep_) lockstep_->Step(ordinal_);
}

void Lockstep::Join(int ordinal) {
  std::lock_guard lock(mutex_);
  ranks_[ordinal] = {};
}

void Lockstep::Step(int ordinal) {
  std::unique_lock lock(mutex_);
  const auto found = ranks_.find(ordinal);
  if (found == ranks_.end() || found->second.steps == kLeft) return;
  Progress& own = found->second;
  ++own.steps;
  Release();
  const Seconds timeout = Timeout();
  if (released_.wait_for(lock, timeout, [&] { return own.allowed >= own.steps; })) return;
  Fail("GPU ", Slowest(), " of this process did not arrive within ", timeout.count(),
       " s; check that all ranks are alive and make the same calls, or raise JAX_EXT_TIMEOUT_S");
}

void Lockstep::Leave(int ordinal) {
  std::lock_guard lock(mutex_);
  ranks_[ordinal].steps = kLeft;
  Release();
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
