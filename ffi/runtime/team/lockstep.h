// Keeps a process's ranks in step while they initialize one call. Loading a module, allocating and
// instantiating a graph can wait for the kernels of the process's other GPUs, and hold up their
// launches. So a kernel that waits for peers may only be launched while no rank does such things.
// XLA sees to that between Initialize and Execute, but not within Initialize.
#pragma once

#include <condition_variable>
#include <functional>
#include <limits>
#include <map>
#include <mutex>

#include "ffi/runtime/base/timeout.h"

namespace jax_ext {

class Lockstep {
 public:
  // A wait lasts `slack` longer than the timeout. The rank that it is for may itself be waiting,
  // and its watchdog then names the true cause.
  explicit Lockstep(Seconds slack = Seconds(5)) : slack_(slack) {}

  // In Prepare. XLA does not say how many of a run's ranks are in this process. But it lets none
  // initialize before those that share a communicator with it have prepared.
  void Join(int ordinal);

  // A rank, for as long as it initializes the call. One that has not joined waits for nobody.
  class Rank {
   public:
    Rank(Lockstep& lockstep, int ordinal) : lockstep_(lockstep), ordinal_(ordinal) {}
    Rank(const Rank&) = delete;
    ~Rank() { lockstep_.Leave(ordinal_); }

    // Calls `launch` while each other rank is at its own, or has finished. A group's ranks do so
    // equally often; those of different groups need not.
    void Together(const std::function<void()>& launch) const;

    // After the last launch. In the call's first run XLA goes on to load kernels, so there this
    // waits for the others' launches too.
    void Finish() const { lockstep_.Finish(ordinal_); }

   private:
    Lockstep& lockstep_;
    const int ordinal_;
  };

 private:
  static constexpr int kLeft = std::numeric_limits<int>::max(), kFinished = kLeft - 1;

  // Unlike a barrier's phases, counts let a rank that joins late catch up. Otherwise it would wait
  // for a rank that waits, by way of another process, for it.
  struct Progress {
    int steps = kLeft;
    int allowed = 0;  // It never falls, though a rank that has left may join the next run.
    bool has_finished_before = false;
  };

  void Step(int ordinal);
  void Finish(int ordinal);
  void Leave(int ordinal);
  void Reach(Progress& own, int steps, std::unique_lock<std::mutex>& lock);
  int Slowest() const;
  void Release();

  const Seconds slack_;
  std::mutex mutex_;
  std::condition_variable released_;
  std::map<int, Progress> ranks_;  // By ordinal.
};

}  // namespace jax_ext
