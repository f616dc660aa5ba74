// Owns all that the process holds on its GPUs. It lives as long as somebody has a token.
#pragma once

#include <future>

#include "ffi/runtime/memory/heap.h"
#include "ffi/runtime/team/team.h"

namespace jax_ext {

class Runtime {
 public:
  // Dropping the last one leaves the freeing to the cleaner's thread. But if a peer has already
  // launched a call that this process is yet to make, the runtime stays for the next token.
  using Token = std::shared_ptr<Runtime>;

  // One process's succession of runtimes. Tests make several, to stand for several processes.
  class Source {
   public:
    // The runtime that exists, or else a new one. This waits for nothing.
    Token Acquire();

   private:
    void Release();

    std::mutex mutex_;
    std::weak_ptr<Runtime> current_;
    Runtime* running_ = nullptr;
    int owners_ = 0;  // Sets of tokens. A new one may begin before the last is released.
    std::shared_ptr<std::promise<void>> freed_;
    std::shared_future<void> latest_freed_;
  };

  static Token Acquire();

  Device& GetDevice(int ordinal);

  // `comm` is null for a group of one rank.
  Team& GetTeam(Device& device, ncclComm_t comm);

  // The caller numbers its heaps. An ordinal of kHost stands for a CPU device.
  static constexpr int kHost = -1;
  Heap& GetHeap(uint64_t number, const std::vector<int>& ordinals);

  // Null for kHost.
  Device* FindDevice(int ordinal) { return ordinal == kHost ? nullptr : &GetDevice(ordinal); }

 private:
  explicit Runtime(std::shared_future<void> previous_freed)
      : previous_freed_(std::move(previous_freed)) {}
  ~Runtime() = default;

  bool LeaveGroups();
  std::shared_ptr<Segment> NewSegment(const std::vector<int>& ordinals, uint64_t tag, size_t size);
  void Free(Segment* segment);

  std::shared_future<void> previous_freed_;
  Tally alive_{counters.runtimes};
  std::mutex mutex_;
  // Each is freed before those above it, which it uses.
  std::map<int, Device> devices_;
  HeapIndex heap_index_;
  std::map<const Group*, Team> teams_;
  std::map<uint64_t, Heap> heaps_;
};

}  // namespace jax_ext
