// Heaps in host memory. Each thread stands for a process.
#include "ffi/runtime/memory/heap.h"

#include <algorithm>

#include "ffi/testing/fails_with.h"
#include "ffi/testing/ranks.h"

using namespace jax_ext;

namespace {

constexpr int kProcesses = 3;
constexpr size_t kMiB = 1 << 20;

class Process {
 public:
  Process(Gatherer<Heap::Message>& group, int rank) : group_(group), rank_(rank) { Restart(); }

  void Restart() {
    heap_.emplace([this](uint64_t tag, size_t size) {
      if (is_broken) Fail("the GPU has failed");
      size_t held = 0;
      for (const auto& weak : segments_) held += weak.expired() ? 0 : weak.lock()->size;
      if (held + size > room) throw OutOfMemory("");
      auto segment = std::shared_ptr<Segment>(new Segment{tag, size, {}});
      segment->shards.emplace_back(nullptr, Memory::kShareable, size, bytes_held);
      segments_.push_back(segment);
      return segment;
    });
  }

  std::unique_ptr<Heap::Block> Allocate(size_t bytes, uint64_t fingerprint = 0) {
    return heap_->Allocate(bytes, fingerprint,
                           [&](auto message) { return group_(rank_, message); });
  }

  void Rendezvous(Heap::Phase phase) {
    heap_->Rendezvous(phase, [&](auto message) { return group_(rank_, message); });
  }

  // The segment's tag, and the offset in it.
  std::pair<uint64_t, size_t> Place(const Heap::Block& block) const {
    for (const auto& weak : segments_) {
      auto segment = weak.lock();
      if (!segment) continue;
      size_t offset = uintptr_t(block.address(0)) - uintptr_t(segment->shards[0].data());
      if (offset < segment->size) return {segment->tag, offset};
    }
    throw std::logic_error("the block is in no segment");
  }

  bool is_broken = false;
  size_t room = 1 << 30;
  Counter bytes_held;

 private:
  Gatherer<Heap::Message>& group_;
  int rank_;
  std::vector<std::weak_ptr<Segment>> segments_;
  std::optional<Heap> heap_;
};

template <typename Body>
void OnProcesses(Body body) {
  Gatherer<Heap::Message> group(kProcesses);
  OnRanks(kProcesses, [&](int rank) {
    Process process(group, rank);
    body(process, rank);
  });
  EXPECT_EQ(counters.bytes_in_use, 0);
}

TEST(FreeList, GapsNeverOverlapAndMergeAgain) {
  constexpr size_t kCapacity = 500;
  std::mt19937 random(0);
  FreeList gaps(kCapacity);
  std::string bytes(kCapacity, ' ');
  std::vector<std::pair<size_t, size_t>> taken;
  for (int round = 0; round < 20'000 || !taken.empty(); ++round) {
    if (size_t size = 1 + random() % 40; round < 20'000 && random() % 2) {
      auto offset = gaps.Take(size);
      std::string gap(size, ' ');
      EXPECT_TRUE(offset ? bytes.substr(*offset, size) == gap : bytes.find(gap) == bytes.npos);
      if (offset) taken.emplace_back(*offset, size), bytes.replace(*offset, size, size, 'x');
    } else if (!taken.empty()) {
      std::swap(taken[random() % taken.size()], taken.back());
      auto [offset, length] = taken.back();
      taken.pop_back(), gaps.Give(offset, length), bytes.replace(offset, length, length, ' ');
    }
    EXPECT_EQ(gaps.IsUnused(), taken.empty());
  }
}

// Also if a process frees many at once, on another thread, or starts its heap again.
TEST(Heap, ABlockHasOnePlaceThatNoProcessStillUses) {
  using Place = std::pair<uint64_t, size_t>;
  Gatherer<Place> places(kProcesses);
  OnProcesses([&](Process& process, int rank) {
    std::mt19937 whims(rank), script(0);
    std::map<Place, std::pair<size_t, std::unique_ptr<Heap::Block>>> kept;
    std::jthread freeing;
    for (int round = 0; round < 3000; ++round) {
      const size_t bytes = 1 + script() % (script() % 50 ? 100'000 : 20 * kMiB);
      auto block = process.Allocate(bytes);
      const auto [tag, offset] = process.Place(*block);
      EXPECT_EQ(offset % kAlignment, 0);
      EXPECT_EQ(std::ranges::count(places(rank, {tag, offset}), Place(tag, offset)), kProcesses);
      for (const auto& [place, held] : kept) {
        EXPECT_TRUE(place.first != tag || place.second >= offset + bytes ||
                    place.second + held.first <= offset);
      }
      block->address(0)[bytes - 1] = {};
      if (whims() % 3) kept[{tag, offset}] = {bytes, std::move(block)};
      if (whims() % 100 == 0) freeing = std::jthread([all = std::move(kept)] {}), kept.clear();
      if (whims() % 1000 == 0) process.Restart();
    }
  });
}

TEST(Heap, RoundsLeaveItFlat) {
  OnProcesses([](Process& process, int rank) {
    std::deque<std::unique_ptr<Heap::Block>> late;
    for (int round = 0; round < 10'000; ++round) {
      late.push_back(process.Allocate(100'000));
      EXPECT_EQ(late.back()->in_new_segment, (round == 0));
      if (round % (1 + 50 * rank) == 0) late.clear();
    }
    EXPECT_EQ(process.bytes_held, Heap::kLeastGrowth);
  });
}

TEST(Heap, AllHearOfADifferentRequest) {
  OnProcesses([](Process& process, int rank) {
    EXPECT_TRUE(FailsWith("(8 and 9 bytes", [&] { process.Allocate(8 + (rank == 2)); }));
    EXPECT_TRUE(FailsWith("different sizes, shapes", [&] { process.Allocate(8, rank == 1); }));
    EXPECT_TRUE(process.Allocate(8));
  });
}

TEST(Heap, AllHearThatOneIsFull) {
  OnProcesses([](Process& process, int rank) {
    if (rank == 1) process.room = 50 * kMiB;
    auto first = process.Allocate(40 * kMiB);
    EXPECT_TRUE(FailsWith("1 of 3 processes have no room", [&] { process.Allocate(46 * kMiB); }));
    EXPECT_EQ(process.bytes_held, 40 * kMiB);
    // There is room for what is asked, though not for the usual growth.
    process.Allocate(9 * kMiB);
    EXPECT_EQ(process.bytes_held, 50 * kMiB);
    first.reset();
    EXPECT_TRUE(process.Allocate(46 * kMiB));
    EXPECT_EQ(process.bytes_held, 46 * kMiB);
  });
}

TEST(Heap, AllStayInStepWhenOneFails) {
  Gatherer<std::pair<uint64_t, size_t>> places(kProcesses);
  OnProcesses([&](Process& process, int rank) {
    auto check_next = [&] {
      auto place = process.Place(*process.Allocate(8));
      EXPECT_EQ(std::ranges::count(places(rank, place), place), kProcesses);
    };
    process.is_broken = rank == 1;
    EXPECT_TRUE(FailsWith(rank == 1 ? "has failed" : "1 of 3", [&] { process.Allocate(8); }));
    process.is_broken = false;
    check_next();
    for (Heap::Phase phase : {Heap::kReady, Heap::kFailed}) {
      auto other = [&] { rank == 1 ? process.Rendezvous(phase) : void(process.Allocate(8)); };
      EXPECT_TRUE(FailsWith("call again in all", other));
      check_next();
    }
  });
}

}  // namespace
