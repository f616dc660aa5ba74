// Runs collective kernels for a group whose ranks cannot trade addresses before every run: one that
// spans hosts, has more than kMaxRanks, or shares no /dev/shm. A shared buffer is staged in an
// arena, at one offset on all ranks, or lies in the symmetric heap. See docs/design/hosts.md.
#pragma once

#include <set>

#include "ffi/runtime/memory/heap_index.h"
#include "ffi/runtime/team/capture.h"
#include "ffi/runtime/team/stream_exchange.h"
#include "ffi/runtime/team/team_launcher.h"

namespace jax_ext {

// What the ranks must set up follows from the calls that they have made, so they agree on when to
// meet without asking each other.
class StagedRoute {
 public:
  StagedRoute(Device& device, Group& group, const HeapIndex& heap_index);

  // Such calls share the arena or the watchdog, so they take turns.
  static bool RunsAlone(const KernelCall& call);

  // As DeviceRoute's.
  void Initialize(const KernelCall& call, Buffers buffers, const Capture& capture, uint64_t run,
                  CUstream stream, const Lockstep::Rank& in_step);
  void Launch(const KernelCall& call, Buffers buffers, Capture* capture,
              Connection::Channel channel, CUstream stream);
  void ForgetSegment(uint64_t tag);

  // Peers then count on this rank's memory, and the network may still write to it.
  bool IsConnected() const;

 private:
  struct Arena {
    std::unique_ptr<Memory> memory;
    size_t size;
    Window window;
  };

  void SetUp(const KernelCall& call);
  std::vector<uint64_t> Gather(const KernelCall& call, uint64_t word);
  // Whether any rank has a problem. Throws if their words differ.
  bool Meet(const KernelCall& call, uint64_t word, bool has_problem);
  const Arena* FindArena(const KernelCall& call) const;
  std::vector<void*> Staged(const KernelCall& call, Buffers buffers) const;
  std::vector<SharedLayout> ShareFromHeap(const KernelCall& call, void* buffer);
  std::vector<SharedLayout> Pages(const Window& window, size_t offset, void* own) const;
  Connection::Metadata& MetadataOf(const KernelCall& call, Connection::Channel channel);

  Device& device_;
  Group& group_;
  const HeapIndex& heap_index_;
  std::optional<StreamExchange> exchange_;  // Unless the group has one rank.
  TeamLauncher launcher_;
  std::deque<Arena> arenas_;  // By size. Graphs may refer to any of them.
  std::map<GinNeeds, Connection> connections_;
  Connection* first_connection_ = nullptr;   // It has the windows of arenas and segments.
  std::map<uint64_t, Window> heap_windows_;  // By segment tag.
  std::set<uint64_t> agreed_;                // The fingerprints of calls that are set up.
  std::exception_ptr failure_;               // After it, the ranks may be out of step.

  // The run at hand.
  uint64_t run_ = 0;
  std::set<uint64_t> compared_;  // Places in the heap.
  CUstream stream_ = nullptr;
  const Lockstep::Rank* in_step_ = nullptr;  // Valid within Initialize.
};

}  // namespace jax_ext
