// Calls on several streams, and ranks that dispatch ahead of each other, on a fake GPU.
#include <barrier>
#include <random>

#include "ffi/testing/fake_programs.h"

namespace {

TEST(Overlap, OnlySmallCallsOnDifferentChannelsOverlap) {
  OnCommunicators([&](Runtime::Source& process, ncclComm_t comm, int) {
    struct Call {
      bool is_started, is_large;
    };
    std::mt19937 script(0);
    std::vector<Call> calls;
    Program program(process.Acquire(), 0, comm);
    char buffers[200];
    for (char& buffer : buffers) {
      const Call call = calls.emplace_back(script() % 2, script() % 8 == 0);
      const Words grid{call.is_large ? 600 : 32, 1, 1};
      program.Append(With(Collective(false, false), "grid", grid), {&buffer}, call.is_started);
    }
    std::vector<fake_gpu::Launch> launches;
    fake_gpu::launches = &launches;
    RunStages(program);
    RunStages(program);
    ASSERT_EQ(launches.size(), 2 * calls.size());
    EXPECT_EQ(launches[calls.size()].follows.size(), calls.size());
    int overlaps = 0;
    for (size_t later = 0; later < calls.size(); ++later) {
      for (size_t earlier = 0; earlier < later; ++earlier) {
        if (launches[later].follows.contains(earlier)) continue;
        ++overlaps;
        EXPECT_NE(launches[earlier].workspace, launches[later].workspace);
        EXPECT_FALSE(calls[earlier].is_large || calls[later].is_large);
      }
    }
    EXPECT_GT(overlaps, 100);
  });
}

TEST(Overlap, ADoneWithOtherBuffersIsAnError) {
  Device device(0);
  Device::Scope scope(device);
  char bytes[3];
  void *started[] = {bytes, bytes + 1, bytes}, *same[] = {bytes + 1, bytes};
  void* moved[] = {bytes, bytes + 2};
  device.side_stream().Start(nullptr, started, [](CUstream) {});
  EXPECT_TRUE(FailsWith("moved one of", [&] { device.side_stream().Await(nullptr, moved); }));

  // The end of a run takes that run's calls, and leaves those of an outer one.
  const uint64_t since = device.side_stream().starts();
  device.side_stream().Start(nullptr, moved, [](CUstream) {});
  device.side_stream().AwaitRest(nullptr, since);
  EXPECT_TRUE(FailsWith("moved one of", [&] { device.side_stream().Await(nullptr, moved); }));
  device.side_stream().Await(nullptr, same);
}

TEST(Dispatch, ARankRunsAheadAndKeepsItsPeersRuntimeAlive) {
  std::barrier is_ahead(kRanks);
  OnCommunicators([&](Runtime::Source& process, ncclComm_t comm, int rank) {
    auto program = Compile(process.Acquire(), comm, true);
    RunStages(*program);
    const Runtime* before = process.Acquire().get();
    if (rank) is_ahead.arrive_and_wait();
    if (rank == 1) program.reset(), program = Compile(process.Acquire(), comm, true);
    EXPECT_EQ(process.Acquire().get(), before);
    for (int run = 0; run < 5000; ++run) RunStages(*program);
    if (!rank) is_ahead.arrive_and_wait();
  });
}

TEST(Dispatch, ANewProgramOfKnownCallsWaitsForAllRanks) {
  std::atomic<int> loaded = 0;
  OnCommunicators([&](Runtime::Source& process, ncclComm_t comm, int rank) {
    Runtime::Token runtime = process.Acquire();
    RunStages(*Compile(runtime, comm, true));
    if (rank == 1) std::this_thread::sleep_for(50ms);
    auto program = Compile(runtime, comm, true);
    ++loaded;
    RunStages(*program);
    EXPECT_EQ(loaded, kRanks);
  });
}

TEST(Dispatch, RanksSkipAndRestartAtRandom) {
  const int64_t launches = counters.device_calls;
  OnCommunicators([&](Runtime::Source& process, ncclComm_t comm, int rank) {
    std::mt19937 whims(rank), script(0);
    std::unique_ptr<Program> kept[2];
    for (int round = 0; round < 600; ++round) {
      const bool pushes = script() % 2;
      if (!kept[pushes]) kept[pushes] = Compile(process.Acquire(), comm, pushes);
      RunStages(*kept[pushes]);
      if (whims() % 8 == 0) kept[pushes].reset();
      if (whims() % 16 == 0) kept[0].reset(), kept[1].reset();
      if (whims() % 4 == 0) std::this_thread::sleep_for(100us);
    }
  });
  EXPECT_EQ(counters.device_calls, launches + 600 * kRanks);
}

TEST(Dispatch, ARankWithAnotherCallEndsThePushesOfThoseAhead) {
  std::barrier step(kRanks);
  OnCommunicators([&](Runtime::Source& process, ncclComm_t comm, int rank) {
    Runtime::Token runtime = process.Acquire();
    const StoredAttributes known = Collective(false, false);
    auto program = Compile(runtime, comm, true);
    RunStages(*program);
    if (rank != 1) RunStages(*program);
    step.arrive_and_wait();
    if (rank == 1) {
      const auto other = With(known, "fingerprint", 2);
      EXPECT_TRUE(FailsWith("different collective", [&] { RunOne(runtime, comm, other); }));
      EXPECT_GT(fake_gpu::writes_to_peers, 0);
    }
    step.arrive_and_wait();
    EXPECT_TRUE(FailsWith("rank 1 of the group gave up", [&] { RunOne(runtime, comm, known); }));
  });
}

}  // namespace
