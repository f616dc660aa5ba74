// The receive buffers of kernels that push large messages, on a fake GPU.
#include <barrier>
#include <set>

#include "ffi/include/jax_ext/abi/workspace_layout.h"
#include "ffi/runtime/team/connection.h"
#include "ffi/testing/fake_programs.h"

namespace {

constexpr int64_t kMiB = 1 << 20;

StoredAttributes Push(int64_t bytes, int64_t call = 0) {
  return With(With(Collective(false, false), "receive_bytes", bytes), "fingerprint", bytes + call);
}

// Where the kernel finds rank 0's.
const char* WorkspaceOf(Runtime::Token runtime, ncclComm_t comm, const StoredAttributes& call) {
  const char* found = nullptr;
  fake_gpu::on_launch = [&](void** parameters) {
    found = static_cast<detail::TeamHeader*>(parameters[0])->first_workspace;
  };
  RunOne(std::move(runtime), comm, call);
  fake_gpu::on_launch = nullptr;
  return found;
}

TEST(ReceiveBuffers, CallsOfOneSizeShareThemAndOthersLieApart) {
  OnCommunicators([](Runtime::Source& process, ncclComm_t comm, int) {
    Runtime::Token runtime = process.Acquire();
    const char* small = WorkspaceOf(runtime, comm, Push(kMiB));
    const char* large = WorkspaceOf(runtime, comm, Push(4 * kMiB));
    const char* mailboxes = WorkspaceOf(runtime, comm, Collective(false, false));
    EXPECT_EQ(std::set({small, large, mailboxes}).size(), 3);
    EXPECT_GE(std::abs(large - small), Connection::kChannels * 2 * kMiB);
    EXPECT_EQ(WorkspaceOf(runtime, comm, Push(kMiB, 1)), small);
  });
}

TEST(ReceiveBuffers, AllRanksHearThatOneIsFullAndGoOn) {
  OnCommunicators([](Runtime::Source& process, ncclComm_t comm, int rank) {
    Runtime::Token runtime = process.Acquire();
    RunOne(runtime, comm, Collective(false, false));
    fake_gpu::is_full = rank == 1;
    EXPECT_TRUE(FailsWith("bytes of receive buffers", [&] { RunOne(runtime, comm, Push(kMiB)); }));
    fake_gpu::is_full = false;
    EXPECT_TRUE(WorkspaceOf(runtime, comm, Push(kMiB)));
  });
}

TEST(ReceiveBuffers, ARankWithAnotherCallEndsThePushesOfThoseAhead) {
  std::barrier step(kRanks);
  OnCommunicators([&](Runtime::Source& process, ncclComm_t comm, int rank) {
    Runtime::Token runtime = process.Acquire();
    Program program(runtime, 0, comm);
    program.Append(Push(kMiB), {nullptr});
    RunStages(program);
    if (rank != 1) RunStages(program);
    step.arrive_and_wait();
    if (rank == 1) {
      fake_gpu::writes_to_peers = 0;
      EXPECT_TRUE(FailsWith("different collective", [&] { RunOne(runtime, comm, Push(kMiB, 1)); }));
      // On each peer and channel, and for both turns: the mailboxes' headers, and one flag.
      EXPECT_EQ(fake_gpu::writes_to_peers,
                (kRanks - 1) * Connection::kChannels * 2 * (detail::kMailboxBlocks + 1));
    }
    step.arrive_and_wait();
  });
}

}  // namespace
