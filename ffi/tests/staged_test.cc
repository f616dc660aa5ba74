// Groups that span hosts or have many ranks, on a fake GPU.
#include "ffi/runtime/team/workspace.h"
#include "ffi/testing/fake_programs.h"

namespace {

using detail::LinkLayout;

constexpr int kProxy = 2, kEfa = 5;
constexpr size_t kMiB = 1 << 20;

// Its shared buffer is an in/out of so many bytes, or with 0 a symmetric array.
StoredAttributes WithGin(int64_t bytes, Words gin = {1, 3, 0, 0, 0, 0}) {
  auto call = With(With(Collective(true, true), "wide", 1), "gin", gin);
  call = With(call, "fingerprint", 1000 * bytes + gin[1] + 10 * gin[4]);
  return bytes ? With(With(call, "symmetric", Words{}), "staged", Words{0, bytes, 1, 1}) : call;
}

void RunOn(Runtime::Token runtime, ncclComm_t comm, const StoredAttributes& call, void* buffer) {
  Program program(std::move(runtime), 0, comm);
  program.Append(call, {buffer});
  RunStages(program);
}

// A runtime stays until its communicator has gone.
template <typename Body>
void OnHosts(int ranks, fake_gpu::Machine machine, Body body) {
  machine.gathers = true;
  auto comms = fake_gpu::NewCommunicators(ranks, machine);
  std::vector<Runtime::Source> processes(ranks);
  OnRanks(ranks, [&](int rank) { body(processes[rank].Acquire(), comms[rank], rank); });
  EXPECT_TRUE(cleaner::Wait(30s));
  for (ncclComm_t comm : comms) fake_gpu::Destroy(comm);
  for (auto& process : processes) process.Acquire();
  CheckAllIsFreed();
}

TEST(Staged, TablesHaveEveryRankAndPointersToTheNearOnes) {
  OnHosts(12, {.hosts = 2, .gin_back_end = kProxy}, [](auto runtime, ncclComm_t comm, int rank) {
    std::vector<char> buffer(100, 7);
    fake_gpu::on_launch = [&](void** parameters) {
      const auto* pages = *static_cast<SharedLayout**>(parameters[1]);
      for (int peer = 0; peer < 12; ++peer) {
        const SharedLayout& page = pages[peer / kMaxRanks];
        EXPECT_EQ(bool(page.addresses[peer % kMaxRanks]), peer / 6 == rank / 6);
        EXPECT_EQ(page.windows[peer % kMaxRanks], pages->windows[0]);
      }
      ++static_cast<char*>(pages[rank / kMaxRanks].addresses[rank % kMaxRanks])[99];
    };
    RunOn(runtime, comm, WithGin(100), buffer.data());
    EXPECT_EQ(buffer[99], 8);
    EXPECT_EQ(fake_gpu::required.ginConnectionType, NCCL_GIN_CONNECTION_FULL);
    EXPECT_EQ(fake_gpu::required.ginSignalCount, 5);
  });
}

TEST(Staged, KnownCallsDoNotMeetAndKeepTheirArena) {
  Gatherer<int> barrier(2);
  OnHosts(2, {.hosts = 2, .gin_back_end = kProxy}, [&](auto runtime, ncclComm_t comm, int rank) {
    std::vector<char> buffer(9 * kMiB);
    auto arena_of = [&](size_t bytes) {
      RunOn(runtime, comm, WithGin(bytes), buffer.data());
      return std::get<1>(fake_gpu::copies.back());
    };
    void* const first = arena_of(100);
    std::set<void*> arenas;
    for (size_t bytes = kMiB; bytes <= 9 * kMiB; bytes += kMiB / 2) arenas.insert(arena_of(bytes));
    EXPECT_EQ(arenas.size(), 4);  // Of 2, 4, 8 and 16 MiB.
    barrier(rank, 0);
    const int64_t before = counters.rendezvous;
    EXPECT_EQ(arena_of(100), first);
    EXPECT_EQ(counters.rendezvous, before);
  });
}

TEST(Staged, TheRuntimeStaysWhilePeersMayCountOnIt) {
  auto comms = fake_gpu::NewCommunicators(2, {.hosts = 2, .gin_back_end = kProxy, .gathers = true});
  std::vector<Runtime::Source> processes(2);
  OnRanks(2, [&](int rank) {
    char buffer[8];
    Runtime::Token kept = rank ? processes[rank].Acquire() : nullptr;
    for (int run = 0; run < 3; ++run)
      RunOn(processes[rank].Acquire(), comms[rank], WithGin(8), buffer);
  });
  EXPECT_EQ(counters.runtimes, 2);
  for (ncclComm_t comm : comms) fake_gpu::Destroy(comm);
  for (auto& process : processes) process.Acquire();
  CheckAllIsFreed();
}

TEST(Staged, AllRanksHearThatOneIsFullAndGoOn) {
  OnHosts(3, {.hosts = 3, .gin_back_end = kProxy}, [](auto runtime, ncclComm_t comm, int rank) {
    char buffer[8];
    fake_gpu::is_full = rank == 1;
    EXPECT_TRUE(FailsWith("no room", [&] { RunOn(runtime, comm, WithGin(8), buffer); }));
    fake_gpu::is_full = false;
    RunOn(runtime, comm, WithGin(8), buffer);
  });
}

TEST(Staged, DifferentNewCallsAreAnErrorOnAllRanks) {
  OnHosts(2, {.hosts = 2, .gin_back_end = kProxy}, [](auto runtime, ncclComm_t comm, int rank) {
    char buffer[16];
    EXPECT_TRUE(FailsWith("different collective",
                          [&] { RunOn(runtime, comm, WithGin(8 + rank), buffer); }));
  });
}

TEST(Staged, SymmetricArraysAreNotCopiedAndTheirWindowsGoWithThem) {
  Gatherer<Heap::Message> messages(2);
  OnHosts(2, {.hosts = 2, .gin_back_end = kProxy}, [&](auto runtime, ncclComm_t comm, int rank) {
    char elsewhere[8];
    EXPECT_TRUE(FailsWith("not in the symmetric heap",
                          [&] { RunOn(runtime, comm, WithGin(0), elsewhere); }));
    auto block = InNewSegment(*runtime, messages, rank);
    for (int run = 0; run < 2; ++run) RunOn(runtime, comm, WithGin(0), block->address(0));
    EXPECT_TRUE(fake_gpu::copies.empty());
  });
}

TEST(Staged, ARefusalNamesTheSettingToChange) {
  const std::pair<fake_gpu::Machine, const char*> cases[] = {
      {{.hosts = 2}, "NCCL_GIN_ENABLE=0"},
      {{.hosts = 2, .gin_back_end = kEfa}, "set NCCL_GIN_TYPE=2"},
      {{.hosts = 2, .gin_back_end = kProxy, .has_only_rails = true}, "rail_only=True"},
  };
  for (const auto& [machine, words] : cases) {
    OnHosts(4, machine, [&](auto runtime, ncclComm_t comm, int) {
      char buffer[8];
      EXPECT_TRUE(FailsWith(words, [&] { RunOn(runtime, comm, WithGin(8), buffer); }));
      if (!machine.has_only_rails) return;
      RunOn(runtime, comm, WithGin(8, {1, 3, 0, 2, 1, 0}), buffer);
      EXPECT_EQ(fake_gpu::required.ginConnectionType, NCCL_GIN_CONNECTION_RAIL);
      EXPECT_EQ(fake_gpu::required.worldGinBarrierCount, 0) << "NCCL would refuse it";
    });
  }
}

TEST(Staged, OneHostNeedsNoNetwork) {
  OnHosts(9, {}, [](auto runtime, ncclComm_t comm, int) {
    char buffer[8];
    RunOn(runtime, comm, WithGin(8), buffer);
    EXPECT_EQ(fake_gpu::required.ginConnectionType, NCCL_GIN_CONNECTION_NONE);
  });
}

TEST(Layout, MemoryStaysBoundedAsTheJobGrows) {
  for (int ranks = 2; ranks <= 4096; ++ranks) {
    const size_t bytes = ChannelBytes(ranks, 1, {.contexts = 1, .has_links = true});
    EXPECT_LE(bytes, 32 * kMiB + 129 * 1024 + 520 * std::max(ranks, 16)) << ranks;
  }
  EXPECT_EQ(ChannelBytes(128, 1, {.contexts = 1, .has_links = true}) / kMiB, 32);
  EXPECT_EQ(ChannelBytes(1024, 8, {.contexts = 1, .has_links = true}) / kMiB, 32);
  EXPECT_EQ(ChannelBytes(1024, 8, {.contexts = 4, .signals = 64}), 128 * 1024 + 128 + 2048 + 2048);
}

TEST(Layout, SlotsNeitherOverlapNorLeaveTheWorkspace) {
  for (int ranks : {2, 3, 9, 16, 17, 65, 128, 1024}) {
    const LinkLayout layout(ranks);
    size_t end = layout.uses(layout.links);
    for (int slot = 0; slot < 4 * layout.links; ++slot) {
      const size_t piece = layout.piece(slot / 4, slot % 2, slot / 2 % 2);
      EXPECT_TRUE(piece % LinkLayout::kLineBytes == 0 && piece - LinkLayout::kHeaderBytes >= end);
      end = piece + layout.piece_bytes;
    }
    EXPECT_EQ(end, layout.bytes());
  }
}

}  // namespace
