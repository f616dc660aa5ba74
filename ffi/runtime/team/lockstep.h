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

namespace jax_ext {

class Lockstep {
 public:
  // In Prepare. XLA does not say how many of a run's ranks are in this process. But it lets none
  // initialize before those that share a communicator with it have prepared.
  void Join(int ordinal);

  // A rank, for as long as it initializes the call. One that has not joined waits for nobody.
  class Rank {
   public:
    Rank() = default;
    Rank(Lockstep& lockstep, int ordinal) : lockstep_(&lockstep), ordinal_(ordinal) {}
    Rank(const Rank&) = delete;
    ~Rank();

    // Calls `launch` while each other rank is at its own, or has left. A group's ranks do so
    // equally often; those of different groups need not.
    void Together(const std::function<void()>& launch) const;

   private:
    Lockstep* lockstep_ = nullptr;
    int ordinal_ = 0;
  };

 private:
  static constexpr int kLeft = std::numeric_limits<int>::max();

  // Unlike a barrier's phases, counts let a rank that joins late catch up. Otherwise it would wait
  // for a rank that waits, by way of another process, for it.
  struct Progress {
    int steps = 0;
    int allowed = 0;  // It never falls, though a rank that has left may join the next run.
  };

  void Step(int ordinal);
  void Leave(int ordinal);
  int Slowest() const;
  void Release();

  std::mutex mutex_;
  std::condition_variable released_;
  std::map<int, Progress> ranks_;  // By ordinal.
};

}  // namespace jax_ext
