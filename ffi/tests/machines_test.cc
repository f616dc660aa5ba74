// What only a machine with several GPUs would show, on a fake one.
#include <algorithm>

#include "ffi/testing/fake_programs.h"

namespace {

constexpr size_t kGiB = 1ull << 30;

// One call for each of these buffers of XLA's.
void RunOnBuffers(Runtime::Token runtime, ncclComm_t comm, const std::vector<void*>& buffers) {
  Program program(std::move(runtime), 0, comm);
  for (void* buffer : buffers) {
    program.Append(With(Collective(false, true), "symmetric", Words{}), {buffer});
  }
  RunStages(program);
}

TEST(Machines, NonBlockingCommunicatorsAreAwaited) {
  OnCommunicators(
      [&](Runtime::Source& process, ncclComm_t comm, int) {
        Runtime::Token runtime = process.Acquire();
        void* buffer = fake_gpu::NewAllocation(kGiB);
        RunOne(runtime, comm, Collective(true, false));
        RunOnBuffers(runtime, comm, {buffer});
        EXPECT_EQ(fake_gpu::WindowOffsets(comm).size(), 4);
        fake_gpu::DeleteAllocation(buffer);
      },
      {.is_non_blocking = true});
}

TEST(Machines, ASegmentIsFreedOnOneRankWithinARun) {
  Gatherer<Heap::Message> messages(kRanks);
  Gatherer<std::vector<uintptr_t>> offsets(kRanks);
  OnCommunicators([&](Runtime::Source& process, ncclComm_t comm, int rank) {
    CallSite site(process.Acquire(), Collective(false, true));
    Device& device = site.runtime->GetDevice(0);
    Device::Scope scope(device);
    auto in_new_segment = [&] { return InNewSegment(*site.runtime, messages, rank); };
    auto initialize = [&](const Heap::Block& block, uint64_t run) {
      void* buffers[] = {block.address(0)};
      site.Initialize(site.runtime->GetTeam(device, comm), device, buffers, run, nullptr);
    };
    auto old = in_new_segment(), first = in_new_segment(), second = in_new_segment();
    initialize(*old, Team::NewRun());
    const uint64_t run = Team::NewRun();
    initialize(*first, run);
    if (rank == 1) old.reset(), cleaner::Wait(30s);
    initialize(*second, run);
    auto mine = fake_gpu::WindowOffsets(comm);
    EXPECT_EQ(mine.size(), 3);
    EXPECT_EQ(std::ranges::count(offsets(rank, mine), mine), kRanks);
  });
}

TEST(Machines, LargeWindowsMakeRoomForEachOther) {
  OnCommunicators([&](Runtime::Source& process, ncclComm_t comm, int rank) {
    Runtime::Token runtime = process.Acquire();
    std::vector<void*> large;
    for (int at = 0; at < 7; ++at) {
      large.push_back(fake_gpu::NewAllocation(rank == at % kRanks ? 16 * kGiB : kGiB));
    }
    for (void* buffer : large) RunOnBuffers(runtime, comm, {buffer});
    // The last has no room until the space is cleared, and the others must come back.
    RunOnBuffers(runtime, comm, {large[6], large[0], large[5], large[1]});
    EXPECT_EQ(fake_gpu::WindowOffsets(comm).size(), 5);
    EXPECT_TRUE(FailsWith("NCCL_WIN_STRIDE", [&] { RunOnBuffers(runtime, comm, large); }));
    RunOnBuffers(runtime, comm, {large[6]});
    for (void* buffer : large) fake_gpu::DeleteAllocation(buffer);
  });
}

TEST(Machines, APoolIsNotRegisteredTwice) {
  OnCommunicators([&](Runtime::Source& process, ncclComm_t comm, int rank) {
    void *pool = fake_gpu::NewAllocation(60 * kGiB), *other = fake_gpu::NewAllocation(kGiB);
    RunOnBuffers(process.Acquire(), comm, {pool, rank ? static_cast<char*>(pool) + 256 : other});
    for (void* buffer : {pool, other}) fake_gpu::DeleteAllocation(buffer);
  });
}

TEST(Machines, OnlyItsUsersAskForMultimem) {
  Gatherer<int> requests(kRanks);
  OnCommunicators(
      [&](Runtime::Source& process, ncclComm_t comm, int rank) {
        Runtime::Token runtime = process.Acquire();
        const StoredAttributes plain = Collective(true, false);
        RunOne(runtime, comm, plain);
        EXPECT_EQ(std::ranges::max(requests(rank, fake_gpu::multimem_requests)), 0);
        for (auto user : {With(plain, "multimem", 1), With(plain, "format", 1)}) {
          EXPECT_TRUE(FailsWith("NCCL_NVLS_ENABLE=0", [&] { RunOne(runtime, comm, user); }));
        }
        RunOne(runtime, comm, plain);
      },
      {.has_multimem = true, .refuses_multimem = true});
}

TEST(Machines, AKernelThatNeedsMultimemIsRefusedWithoutIt) {
  auto call = With(With(Collective(true, true), "symmetric", Words{}), "multimem", 1);
  call = With(call, "needs_multimem", Words{0});
  for (bool has_multimem : {false, true}) {
    OnCommunicators(
        [&](Runtime::Source& process, ncclComm_t comm, int rank) {
          Runtime::Token runtime = process.Acquire();
          char* pool = static_cast<char*>(fake_gpu::NewAllocation(kGiB));
          auto run = [&](char* buffer) {
            Program program(runtime, 0, comm);
            program.Append(call, {buffer});
            RunStages(program);
          };
          EXPECT_NE(bool(FailsWith("has no multimem", [&] { run(pool); })), has_multimem);
          EXPECT_EQ(bool(FailsWith("different places", [&] { run(pool + 256 * rank); })),
                    has_multimem);
          fake_gpu::DeleteAllocation(pool);
        },
        {.has_multimem = has_multimem});
  }
}

TEST(Machines, OnlyAGroupWithMultimemReducesInTheSwitch) {
  const Words two_arrays{0, 10, ncclBfloat16, ncclSum, 0, 0, 20, ncclFloat32, ncclSum, 0};
  auto call = With(With(Collective(false, true), "symmetric", Words{}), "switch_call", two_arrays);
  for (bool has_multimem : {false, true}) {
    OnCommunicators(
        [&](Runtime::Source& process, ncclComm_t comm, int) {
          Runtime::Token runtime = process.Acquire();
          for (int run = 0; run < 3; ++run) {
            char* pool = static_cast<char*>(fake_gpu::NewAllocation(kGiB));
            Program program(runtime, 0, comm);
            program.Append(call, {pool, pool + 256, pool, pool + 256});
            RunStages(program);
            decltype(fake_gpu::all_reduces) wanted{{pool, 10, ncclBfloat16},
                                                   {pool + 256, 20, ncclFloat32}};
            wanted.resize(2 * has_multimem);
            EXPECT_EQ(std::exchange(fake_gpu::all_reduces, {}), wanted);
            EXPECT_EQ(fake_gpu::buffers_for_nccl, has_multimem);
            fake_gpu::DeleteAllocation(pool);
          }
        },
        {.has_multimem = has_multimem});
  }
}

using Atomics = testing::TestWithParam<bool>;
INSTANTIATE_TEST_SUITE_P(LinkCarriesThem, Atomics, testing::Bool());

TEST_P(Atomics, NeedALinkThatCarriesThem) {
  const bool carries = GetParam();
  fake_gpu::has_peer_atomics = carries;
  OnCommunicators([&](Runtime::Source& process, ncclComm_t comm, int rank) {
    Runtime::Token runtime = process.Acquire();
    const StoredAttributes plain = Collective(false, false);
    for (auto user : {With(plain, "peer_atomics", 1),
                      With(With(plain, "format", 1), "symbol", "jax_ext_all_gather_matmul")}) {
      user = With(user, "fingerprint", 2);
      EXPECT_NE(bool(FailsWith("atomics", [&] { RunOne(runtime, comm, user, rank); })), carries);
    }
    RunOne(runtime, comm, plain, rank);
  });
}

}  // namespace
