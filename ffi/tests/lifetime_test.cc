// Starting and stopping the production runtime, on a fake GPU.
#include <algorithm>
#include <barrier>
#include <random>

#include "ffi/testing/fake_programs.h"

namespace {

TEST(Lifetime, ThreadsShareOneRuntime) {
  OnRanks(4, [](int) {
    for (int round = 0; round < 300; ++round) {
      Runtime::Token token = Runtime::Acquire();
      EXPECT_EQ(token, Runtime::Acquire());
      Compile(token, nullptr, false);
      if (round % 8 == 0) std::this_thread::sleep_for(100us), token.reset();
    }
  });
  CheckAllIsFreed();
}

TEST(Lifetime, NoReleaseWaitsForTheGpu) {
  auto program = Compile(Runtime::Acquire(), nullptr, false);
  RunStages(*program);
  {
    std::lock_guard gpu_waits_for_a_peer(fake_gpu::busy);
    program.reset();
    EXPECT_FALSE(cleaner::Wait(20ms));
    EXPECT_EQ(counters.modules, 1);
    program = Compile(Runtime::Acquire(), nullptr, false);
    EXPECT_EQ(counters.runtimes, 2);
  }
  RunStages(*program);
  program.reset();
  CheckAllIsFreed();
}

TEST(Lifetime, RanksStopAndStartAlone) {
  Gatherer<Heap::Message> messages(kRanks);
  int64_t launches = counters.device_calls;
  OnCommunicators([&](Runtime::Source& process, ncclComm_t comm, int rank) {
    auto all_gather = [&](const Heap::Message& message) { return messages(rank, message); };
    struct Step {
      Runtime::Token runtime;
      std::unique_ptr<Heap::Block> block{};
      std::unique_ptr<Program> program{};
    };
    std::mt19937 whims(rank), script(0);
    std::deque<Step> kept;
    for (int round = 0; round < 200; ++round) {
      Step& step = kept.emplace_back(Step{process.Acquire()});
      step.block = step.runtime->GetHeap(0, {0}).Allocate(script() % (24 << 20), 0, all_gather);
      step.program = Compile(step.runtime, comm, script() % 2, step.block->address(0));
      RunStages(*step.program);
      if (whims() % 2) kept.pop_front();
      if (whims() % 6 == 0) std::jthread([&] { kept.clear(); });
    }
  });
  EXPECT_EQ(counters.device_calls, launches + 200 * kRanks);
}

TEST(Lifetime, AnArrayOutsideTheHeapIsRefusedByAll) {
  OnCommunicators([&](Runtime::Source& process, ncclComm_t comm, int) {
    int elsewhere;
    auto program = Compile(process.Acquire(), comm, false, &elsewhere);
    EXPECT_TRUE(FailsWith("not in the symmetric heap", [&] { RunStages(*program); }));
    RunStages(*Compile(process.Acquire(), comm, false));
  });
}

TEST(Lifetime, AllHearThatOneHasNoRoomToStartAgain) {
  OnCommunicators([&](Runtime::Source& process, ncclComm_t comm, int rank) {
    RunStages(*Compile(process.Acquire(), comm, false));
    auto program = Compile(process.Acquire(), comm, false);
    fake_gpu::is_full = rank == 1;
    EXPECT_TRUE(FailsWith("no room for its workspace", [&] { RunStages(*program); }));
    fake_gpu::is_full = false;
    RunStages(*program);
  });
}

// When a heap has started again, ranks drop its old segments at different times.
TEST(Lifetime, WindowsKeepOnePlaceOnAllRanks) {
  Gatherer<Heap::Message> messages(kRanks);
  Gatherer<std::vector<uintptr_t>> offsets(kRanks);
  OnCommunicators([&](Runtime::Source& process, ncclComm_t comm, int rank) {
    Runtime::Token runtime = process.Acquire();
    auto use_new_segment = [&] {
      auto block = InNewSegment(*runtime, messages, rank);
      RunStages(*Compile(runtime, comm, false, block->address(0)));
      return block;
    };
    auto old = use_new_segment();
    if (rank == 1) old.reset();
    auto block = use_new_segment();
    auto mine = fake_gpu::WindowOffsets(comm);
    EXPECT_EQ(std::ranges::count(offsets(rank, mine), mine), kRanks);
  });
}

using Graph = testing::TestWithParam<bool>;
INSTANTIATE_TEST_SUITE_P(TakesDeviceComm, Graph, testing::Bool());

// A graph holds the workspace's address, which comes back, and the device communicator, which need
// not.
TEST_P(Graph, OutlivesAPeersRuntime) {
  const bool takes_device_comm = GetParam();
  std::barrier has_stopped(kRanks);
  OnCommunicators([&](Runtime::Source& process, ncclComm_t comm, int rank) {
    auto program = Compile(process.Acquire(), comm, takes_device_comm);
    RunStages(*program, true);
    if (rank == 1) {
      program.reset();
      program = Compile(process.Acquire(), comm, takes_device_comm);
    }
    has_stopped.arrive_and_wait();
    if (takes_device_comm) {
      EXPECT_TRUE(FailsWith("jax.clear_caches() in all", [&] { RunStages(*program); }));
      program = Compile(process.Acquire(), comm, true);
    }
    RunStages(*program);
  });
}

TEST(Lifetime, XlaReplacesItsCommunicator) {
  auto replaced = fake_gpu::NewCommunicators(kRanks);
  OnCommunicators([&](Runtime::Source& process, ncclComm_t comm, int rank) {
    CallSite site(process.Acquire(), Collective(true, false));
    Device& device = site.runtime->GetDevice(0);
    Device::Scope scope(device);
    auto initialize = [&](ncclComm_t live) -> Team& {
      Team& team = site.runtime->GetTeam(device, live);
      site.Initialize(team, device, {}, Team::NewRun(), nullptr);
      return team;
    };
    fake_gpu::is_capturing = true;
    initialize(replaced[rank])
        .Launch(site.kernel, {}, site.CaptureOn(device), device.launch_order(), nullptr);
    fake_gpu::Destroy(replaced[rank]);
    EXPECT_TRUE(FailsWith("has since been replaced", [&] { initialize(comm); }));
    RunStages(*Compile(site.runtime, comm, true));
  });
}

TEST(Lifetime, AKernelThatGivesUpIsAnswered) {
  using detail::FaultMessage;
  Device device(0);
  FaultMessage *healthy = device.faults().NewMessage(), *failing = device.faults().NewMessage(2);
  device.faults().Remember(failing, 7, "planted");
  std::atomic_ref(failing->fault) =
      7ull << FaultMessage::kCallShift | 2 << FaultMessage::kPeerShift | FaultMessage::kLateRank;
  for (int waits = 0; !std::atomic_ref(failing->printed); ++waits) {
    ASSERT_LT(waits, 3000);
    std::this_thread::sleep_for(10ms);
  }
  EXPECT_FALSE(healthy->printed);
  ASSERT_EQ(Faults().size(), 1);
  EXPECT_TRUE(
      Faults()[0].starts_with("jax_ext kernel 'planted' on rank 2, GPU 0: rank 1 did not arrive"));
}

}  // namespace
