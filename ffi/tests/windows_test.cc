#include "ffi/runtime/nccl/windows.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <deque>
#include <random>

#include "ffi/testing/ranks.h"

using namespace jax_ext;

namespace {

constexpr int kRanks = 3, kCalls = 1000, kAllocationBytes = 64;

// Ranks as threads of one address space, where a peer's mapping is the memory itself.
class FakeGroup {
 public:
  template <typename T>
  std::array<T, kMaxRanks> AllGather(Gatherer<T>& gather, int rank, T value) {
    std::array<T, kMaxRanks> gathered{};
    std::ranges::copy(gather(rank, value), gathered.begin());
    return gathered;
  }

  WindowTable::Backend Backend(int rank) {
    return {
        [=, this](WindowTable::Place place) { return AllGather(places_, rank, place); },
        [=, this](const Allocation& allocation) {
          ++registered[rank], ++live[rank];
          auto bases = AllGather(bases_, rank, allocation.base);
          windows[rank].push_back({nullptr, {bases.begin(), bases.end()}});
          windows[rank].back().handle = ncclWindow_t(&windows[rank].back());
          return windows[rank].back();
        },
        [=, this](const Window&) { --live[rank]; },
    };
  }

  std::array<std::deque<Window>, kRanks> windows;
  std::array<size_t, kRanks> registered{}, live{};
  Gatherer<std::byte*> buffers{kRanks};

 private:
  Gatherer<WindowTable::Place> places_{kRanks};
  Gatherer<std::byte*> bases_{kRanks};
};

// Each rank picks its own allocation and offset for every call. Returns the windows registered.
size_t CountWindows(int allocations, bool reallocate) {
  FakeGroup group;
  OnRanks(kRanks, [&](int rank) {
    std::vector<std::byte> memory(allocations * kAllocationBytes);
    std::mt19937 random(rank);
    WindowTable table(kRanks, group.Backend(rank));
    for (uint64_t call = 0; call < kCalls; ++call) {
      std::byte* base = &memory[random() % allocations * kAllocationBytes];
      std::byte* buffer = base + random() % kAllocationBytes;
      table.Trim();
      SharedLayout layout =
          table.Share({base, kAllocationBytes, reallocate && rank ? call : 0}, buffer);
      auto buffers = group.AllGather(group.buffers, rank, buffer);
      for (int peer = 0; peer < kRanks; ++peer) {
        EXPECT_EQ(layout.addresses[peer], buffers[peer]);
        auto* window = static_cast<Window*>(layout.windows[peer]);
        EXPECT_EQ(window->bases[peer] + layout.offsets[peer], buffers[peer]);
      }
      EXPECT_LE(group.live[rank], WindowTable::kCapacity);
    }
  });
  for (size_t count : group.registered) EXPECT_EQ(count, group.registered[0]);
  return group.registered[0];
}

TEST(Windows, AnAllocationIsRegisteredOnce) {
  EXPECT_EQ(CountWindows(1, false), 1);
  EXPECT_LE(CountWindows(4, false), 4 * kRanks);
}

TEST(Windows, AFullTableStartsAgain) {
  EXPECT_GT(CountWindows(100, false), WindowTable::kCapacity);
}

TEST(Windows, ANewAllocationAtAnOldAddressNeedsANewOne) {
  EXPECT_EQ(CountWindows(1, true), kCalls);
}

TEST(Windows, MultimemNeedsOnePlaceOnAllRanks) {
  FakeGroup group;
  OnRanks(kRanks, [&](int rank) {
    std::byte first[kAllocationBytes], second[kAllocationBytes];
    WindowTable table(kRanks, group.Backend(rank));
    auto share = [&](std::byte* base, int offset) {
      return table.Share({base, kAllocationBytes, 0}, base + offset);
    };
    SharedLayout before = share(first, 8);
    EXPECT_TRUE(IsSymmetric(before, kRanks));
    EXPECT_FALSE(IsSymmetric(share(first, 8 * rank), kRanks));
    // Only rank 0 needs a new window, and the others keep to their old one.
    SharedLayout mixed = share(rank ? first : second, 8);
    EXPECT_FALSE(IsSymmetric(mixed, kRanks));
    EXPECT_EQ(mixed.windows[1], before.windows[1]);
  });
}

}  // namespace
