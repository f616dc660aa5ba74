// Processes with several GPUs each, whose groups are the rails.
#include <algorithm>
#include <deque>
#include <random>

#include "ffi/testing/fake_programs.h"

namespace {

constexpr int kProcesses = 2, kGpus = 3;

// One call's first run, and a later one that only compares its symmetric array.
TEST(Lockstep, NoRankLoadsWhileAnotherLaunchesAnExchange) {
  struct Process {
    Runtime::Source source;
    std::optional<CallSite> site;
    std::barrier<> xla{kGpus};
    std::atomic<int> loading = 0, launches = 0;
  } processes[kProcesses];
  const auto call = With(With(Collective(true, true), "wide", 1), "gin", Words{1, 3, 0, 0, 0, 0});
  for (Process& process : processes) process.site.emplace(process.source.Acquire(), call);
  std::vector<std::vector<ncclComm_t>> rails;
  std::deque<Gatherer<Heap::Message>> messages;
  for (int gpu = 0; gpu < kGpus; ++gpu) {
    rails.push_back(fake_gpu::NewCommunicators(
        kProcesses, {.hosts = kProcesses, .gin_back_end = 2, .gathers = true}));
    messages.emplace_back(kProcesses);
  }
  OnRanks(kProcesses * kGpus, [&](int rank) {
    const int host = rank / kGpus, gpu = rank % kGpus;
    Process& process = processes[host];
    CallSite& site = *process.site;
    Device& device = site.runtime->GetDevice(gpu);
    Device::Scope scope(device);
    auto block = site.runtime->GetHeap(gpu, {gpu}).Allocate(1, 0, [&](Heap::Message message) {
      return messages[gpu](host, message);
    });
    void* buffers[] = {block->address(0)};
    int launches = 0;
    fake_gpu::on_all_gather = [&] {
      std::this_thread::sleep_for(gpu * 10ms);
      EXPECT_EQ(process.loading, 0);
      ++launches, ++process.launches;
    };
    for (int run = 1; run <= 2; ++run) {
      site.Prepare(device);
      ++process.loading;
      process.xla.arrive_and_wait();
      std::this_thread::sleep_for(gpu * 30ms);
      --process.loading;
      Team& team = site.runtime->GetTeam(device, rails[gpu][host]);
      site.Initialize(team, device, buffers, Team::NewRun(), nullptr);
      EXPECT_EQ(launches, 1 + run);
      EXPECT_EQ(process.launches, kGpus * launches) << "XLA would now load the next kernel";
      process.xla.arrive_and_wait();
    }
  });
  for (Process& process : processes) process.site.reset();
  EXPECT_TRUE(cleaner::Wait(30s));
  for (const auto& rail : rails) std::ranges::for_each(rail, fake_gpu::Destroy);
  for (Process& process : processes) process.source.Acquire();
  CheckAllIsFreed();
}

TEST(Lockstep, RanksMayJoinLateAndGroupsMayLaunchUnequallyOften) {
  constexpr int kCalls = 3;
  for (int seed = 0; seed < 200; ++seed) {
    Lockstep calls[kProcesses][kCalls];
    std::deque<std::barrier<>> rails;
    for (int gpu = 0; gpu < kGpus; ++gpu) rails.emplace_back(kProcesses);
    std::atomic<int> wanted = 0, launched = 0;
    OnRanks(kProcesses * kGpus, [&](int rank) {
      const int host = rank / kGpus, gpu = rank % kGpus;
      std::mt19937 own(100 * seed + rank), of_rail(100 * seed + 50 + gpu);
      auto dawdle = [&] { std::this_thread::sleep_for(own() % 4 * 200us); };
      dawdle();
      for (Lockstep& call : calls[host]) call.Join(gpu);
      for (Lockstep& call : calls[host]) {
        const Lockstep::Rank in_step(call, gpu);
        const int launches = of_rail() % 4;
        wanted += launches;
        for (int launch = 0; launch < launches; ++launch) {
          dawdle();
          in_step.Together([&] { ++launched; });
          rails[gpu].arrive_and_wait();
        }
        in_step.Finish();
      }
    });
    EXPECT_EQ(launched, wanted);
  }
}

TEST(Lockstep, ARankWithNothingToLaunchWaitsOnlyInTheFirstRun) {
  Lockstep call;
  call.Join(0), call.Join(1);
  std::atomic<bool> launched = false;
  OnRanks(2, [&](int gpu) {
    const Lockstep::Rank in_step(call, gpu);
    if (gpu) in_step.Together([&] { std::this_thread::sleep_for(30ms), launched = true; });
    in_step.Finish();
    EXPECT_TRUE(launched);
  });
  call.Join(0), call.Join(1);
  Lockstep::Rank(call, 0).Finish();
}

TEST(Lockstep, ARankThatFailsAndRunsAgainHoldsNobody) {
  for (int attempt = 0; attempt < 200; ++attempt) {
    Lockstep call;
    call.Join(0), call.Join(1);
    std::atomic<int> launched = 0;
    OnRanks(2, [&](int gpu) {
      Lockstep::Rank(call, gpu).Together([&] { ++launched; });
      call.Join(gpu);
    });
    EXPECT_EQ(launched, 2);
  }
}

TEST(Lockstep, AMissingRankIsNamed) {
  Lockstep call(0s);
  call.Join(0), call.Join(5);
  setenv("JAX_EXT_TIMEOUT_S", "0.05", 1);
  EXPECT_TRUE(FailsWith("GPU 5 of this process did not arrive within 0.05 s",
                        [&] { Lockstep::Rank(call, 0).Together([] { FAIL(); }); }));
  unsetenv("JAX_EXT_TIMEOUT_S");
}

}  // namespace
