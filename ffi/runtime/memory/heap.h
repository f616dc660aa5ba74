// The pool behind symmetric arrays: one process's side of it, for one set of devices.
//
// The processes allocate together, and free whenever they like. Each allocation starts with an
// all-gather that also tells what has been freed, so all have the same allocator state. A block
// thus has one place on every rank, and is used again only when no rank can touch it any more.
#pragma once

#include <deque>
#include <functional>
#include <memory>
#include <mutex>
#include <random>
#include <vector>

#include "ffi/core/free_list.h"
#include "ffi/runtime/cuda/memory.h"

namespace jax_ext {

// What a heap grows by.
struct Segment {
  uint64_t tag;  // Equal in all its processes, and never 0.
  size_t size;
  std::deque<Memory> shards;  // One for each of this process's devices.
};

class Heap {
 public:
  enum Phase : uint64_t { kRequest, kMakingRoom, kGrowing, kReady, kFailed };

  struct Message {
    Phase phase;
    uint64_t bytes = 0, fingerprint = 0, random = 0;
    uint64_t is_new = false, has_no_room = false;
    uint64_t freed_count = 0;  // May be more than the list holds, and then another round follows.
    uint64_t freed[23] = {};
  };
  // Gives every process's message, in one order.
  using AllGather = std::function<std::vector<Message>(const Message&)>;
  // Throws OutOfMemory.
  using NewSegment = std::function<std::shared_ptr<Segment>(uint64_t tag, size_t size)>;

  // Destroying one waits for nothing.
  class Block;

  static constexpr size_t kPageBytes = 2 << 20;
  static constexpr size_t kLeastGrowth = 16 << 20, kMostGrowth = 256 << 20;

  explicit Heap(NewSegment new_segment) : new_segment_(std::move(new_segment)) {}

  // Collective. If the processes' requests differ, or one has no room, all throw and can go on.
  std::unique_ptr<Block> Allocate(size_t bytes, uint64_t fingerprint, const AllGather& all_gather);

  // Collective: kReady is a barrier. A process that fails by itself sends kFailed in place of its
  // next message. Processes whose phases differ all throw, and can go on.
  void Rendezvous(Phase phase, const AllGather& all_gather);

 private:
  struct Arena {
    std::shared_ptr<Segment> segment;
    FreeList gaps;
  };
  struct Lease {
    Arena* arena;
    size_t offset, size, processes_done;
  };
  // Apart from the allocator state, whose lock is held while waiting for peers.
  struct Freed {
    std::mutex mutex;
    std::vector<uint64_t> leases;
  };

  std::vector<Message> Gather(Message message, const AllGather& all_gather);
  std::vector<Message> TradeFrees(Message request, const AllGather& all_gather);
  void Release(uint64_t lease, size_t processes);
  std::unique_ptr<Block> TryLease(size_t bytes, bool in_new_segment);
  void Grow(size_t bytes, const AllGather& all_gather);

  NewSegment new_segment_;
  std::mutex mutex_;
  std::mt19937_64 random_{uint64_t(std::random_device()()) << 32 | std::random_device()()};
  // Until set, the allocator state may differ from the other processes'.
  bool in_step_ = false;
  uint64_t count_ = 0;  // Numbers the arenas and the leases.
  std::map<uint64_t, Arena> arenas_;
  std::map<uint64_t, Lease> leases_;
  std::shared_ptr<Freed> freed_ = std::make_shared<Freed>();
};

class Heap::Block {
 public:
  ~Block();

  std::byte* address(size_t device) const { return segment_->shards.at(device).data() + offset_; }

  // Whether the heap grew for it, which is so in all processes or none.
  const bool in_new_segment;

 private:
  friend Heap;
  Block(const Lease& lease, uint64_t number, std::shared_ptr<Freed> freed, bool in_new_segment);

  std::shared_ptr<Segment> segment_;
  size_t offset_;
  uint64_t number_;
  std::shared_ptr<Freed> freed_;
  Tally in_use_;
};

}  // namespace jax_ext
