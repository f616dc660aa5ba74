// Starting and stopping the production runtime, on a fake GPU.
#include <algorithm>
#include <random>

#include "ffi/testing/fake_programs.h"

namespace {

void ThreadsShareOneRuntime() {
  OnRanks(4, [](int) {
    for (int round = 0; round < 300; ++round) {
      Runtime::Token token = Runtime::Acquire();
      CHECK(token == Runtime::Acquire());
      Compile(token, nullptr, false);
      if (round % 8 == 0) std::this_thread::sleep_for(100us), token.reset();
    }
  });
  CheckAllIsFreed();
}

void NoReleaseWaitsForTheGpu() {
  auto program = Compile(Runtime::Acquire(), nullptr, false);
  Run(*program);
  {
    std::lock_guard gpu_waits_for_a_peer(fake_gpu::busy);
    program.reset();
    CHECK(!cleaner::Wait(20ms) && counters.modules == 1);
    program = Compile(Runtime::Acquire(), nullptr, false);
    CHECK(counters.runtimes == 2);
  }
  Run(*program);
  program.reset();
  CheckAllIsFreed();
}

void RanksStopAndStartAlone() {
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
      Run(*step.program);
      if (whims() % 2) kept.pop_front();
      if (whims() % 6 == 0) std::jthread([&] { kept.clear(); });
    }
  });
  CHECK(counters.device_calls == launches + 200 * kRanks);
}

void AnArrayOutsideTheHeapIsRefusedByAll() {
  OnCommunicators([&](Runtime::Source& process, ncclComm_t comm, int) {
    int elsewhere;
    auto program = Compile(process.Acquire(), comm, false, &elsewhere);
    CHECK(FailsWith("not in the symmetric heap", [&] { Run(*program); }));
    Run(*Compile(process.Acquire(), comm, false));
  });
}

void AllHearThatOneHasNoRoomToStartAgain() {
  OnCommunicators([&](Runtime::Source& process, ncclComm_t comm, int rank) {
    Run(*Compile(process.Acquire(), comm, false));
    auto program = Compile(process.Acquire(), comm, false);
    fake_gpu::is_full = rank == 1;
    CHECK(FailsWith("no room for its workspace", [&] { Run(*program); }));
    fake_gpu::is_full = false;
    Run(*program);
  });
}

// When a heap has started again, ranks drop its old segments at different times.
void WindowsKeepOnePlaceOnAllRanks() {
  Gatherer<Heap::Message> messages(kRanks);
  Gatherer<std::vector<uintptr_t>> offsets(kRanks);
  OnCommunicators([&](Runtime::Source& process, ncclComm_t comm, int rank) {
    Runtime::Token runtime = process.Acquire();
    auto use_new_segment = [&] {
      auto block = runtime->GetHeap(0, {0}).Allocate(1, 0, [&](Heap::Message message) {
        message.is_new = message.phase == Heap::kRequest;
        return messages(rank, message);
      });
      Run(*Compile(runtime, comm, false, block->address(0)));
      return block;
    };
    auto old = use_new_segment();
    if (rank == 1) old.reset();
    auto block = use_new_segment();
    auto mine = fake_gpu::WindowOffsets(comm);
    CHECK(std::ranges::count(offsets(rank, mine), mine) == kRanks);
  });
}

// A graph holds the workspace's address, which comes back, and the device communicator, which need
// not.
void AGraphOutlivesAPeersRuntime(bool takes_device_comm) {
  OnCommunicators([&](Runtime::Source& process, ncclComm_t comm, int rank) {
    auto program = Compile(process.Acquire(), comm, takes_device_comm);
    Run(*program, true);
    if (rank == 1) {
      program.reset();
      program = Compile(process.Acquire(), comm, takes_device_comm);
    }
    if (takes_device_comm) {
      CHECK(FailsWith("jax.clear_caches() in all", [&] { Run(*program); }));
      program = Compile(process.Acquire(), comm, true);
    }
    Run(*program);
  });
}

void XlaReplacesItsCommunicator() {
  auto replaced = fake_gpu::NewCommunicators(kRanks);
  OnCommunicators([&](Runtime::Source& process, ncclComm_t comm, int rank) {
    CallSite site(process.Acquire(), Collective(true, false));
    Device& device = site.runtime->GetDevice(0);
    Device::Scope scope(device);
    auto initialize = [&](ncclComm_t live) -> Team& {
      Team& team = site.runtime->GetTeam(device, live);
      team.Initialize(site.kernel, {}, site.CaptureOn(device), Team::NewRun(), nullptr);
      return team;
    };
    fake_gpu::is_capturing = true;
    initialize(replaced[rank]).Launch(site.kernel, {}, site.CaptureOn(device), nullptr);
    fake_gpu::Destroy(replaced[rank]);
    CHECK(FailsWith("has since been replaced", [&] { initialize(comm); }));
    Run(*Compile(site.runtime, comm, true));
  });
}

void AKernelThatGivesUpIsAnswered() {
  using detail::FaultMessage;
  Device device(0);
  FaultMessage *healthy = device.faults().NewMessage(), *failing = device.faults().NewMessage(2);
  device.faults().Remember(failing, 7, "planted");
  std::atomic_ref(failing->fault) =
      7ull << FaultMessage::kCallShift | 2 << FaultMessage::kPeerShift | FaultMessage::kLateRank;
  for (int waits = 0; !std::atomic_ref(failing->printed); ++waits) {
    CHECK(waits < 3000);
    std::this_thread::sleep_for(10ms);
  }
  CHECK(!healthy->printed && Faults().size() == 1);
  CHECK(
      Faults()[0].starts_with("jax_ext kernel 'planted' on rank 2, GPU 0: rank 1 did not arrive"));
}

void NothingRunsAfterTheStop() {
  bool ran = false;
  cleaner::Stop();
  cleaner::Post([&] { ran = true; });
  CHECK(cleaner::Wait(1s) && !ran);
}

}  // namespace

int main() {
  ThreadsShareOneRuntime();
  NoReleaseWaitsForTheGpu();
  RanksStopAndStartAlone();
  AnArrayOutsideTheHeapIsRefusedByAll();
  AllHearThatOneHasNoRoomToStartAgain();
  WindowsKeepOnePlaceOnAllRanks();
  AGraphOutlivesAPeersRuntime(false);
  AGraphOutlivesAPeersRuntime(true);
  XlaReplacesItsCommunicator();
  AKernelThatGivesUpIsAnswered();
  NothingRunsAfterTheStop();
}
