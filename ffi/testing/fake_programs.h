// Programs for the production runtime on a fake GPU. Each rank's thread stands for a process.
#pragma once

#include "ffi/runtime/base/cleaner.h"
#include "ffi/runtime/program.h"
#include "ffi/testing/fails_with.h"
#include "ffi/testing/fake_gpu.h"
#include "ffi/testing/ranks.h"

using namespace jax_ext;
using namespace std::chrono_literals;

constexpr int kRanks = 3;
using Words = std::vector<int64_t>;

// A collective on one symmetric array, or on no buffer.
inline StoredAttributes Collective(bool takes_device_comm, bool takes_array) {
  constexpr int64_t kTeam = 3, kShared = 4;
  StoredAttributes attributes;
  attributes.values = {
      {"format", kFormatVersion},
      {"name", "k"},
      {"cubin", ""},
      {"symbol", "k"},
      {"digest", "k"},
      {"capability", 90},
      {"grid", Words{1, 1, 1}},
      {"block", Words{32, 1, 1}},
      {"cluster", Words{1, 1, 1}},
      {"shared_memory", 0},
      {"start_early", 0},
      {"parameters", takes_array ? Words{kTeam, 48, kShared, 0} : Words{kTeam, 48}},
      {"buffer_count", 1},
      {"symmetric", Words{0}},
      {"groups", Words{0, 1, 2}},
      {"group_size", kRanks},
      {"fingerprint", 1 + 10 * takes_device_comm + 100 * takes_array},
      {"multimem", 0},
      {"peer_atomics", 0},
      {"nccl_version", int64_t(takes_device_comm ? jax_ext::nccl::kDeviceApiVersion : 0)},
  };
  return attributes;
}

inline std::unique_ptr<Program> Compile(Runtime::Token runtime, ncclComm_t comm,
                                        bool takes_device_comm, void* array = nullptr) {
  auto program = std::make_unique<Program>(std::move(runtime), 0, comm);
  program->Append(Collective(takes_device_comm, array), {array});
  return program;
}

inline void RunStages(Program& program, bool capture = false) {
  program.Initialize(nullptr);
  fake_gpu::is_capturing = capture;
  program.Execute(nullptr);
}

// Collective. The heap starts again, as after a peer's restart, so the block has a new segment.
inline auto InNewSegment(Runtime& runtime, Gatherer<Heap::Message>& messages, int rank) {
  return runtime.GetHeap(0, {0}).Allocate(1, 0, [&](Heap::Message message) {
    message.is_new = message.phase == Heap::kRequest;
    return messages(rank, message);
  });
}

inline StoredAttributes With(StoredAttributes attributes, const char* name, auto value) {
  attributes.values[name] = value;
  return attributes;
}

inline void RunOne(Runtime::Token runtime, ncclComm_t comm, const StoredAttributes& call,
                   int gpu = 0) {
  Program program(std::move(runtime), gpu, comm);
  program.Append(call, {nullptr});
  RunStages(program);
}

inline void CheckAllIsFreed() {
  EXPECT_TRUE(cleaner::Wait(30s));
  EXPECT_EQ(fake_gpu::live_objects, 0);
  EXPECT_TRUE(!counters.runtimes && !counters.modules && !counters.windows &&
              !counters.workspace_bytes);
  EXPECT_TRUE(!counters.bytes_held && !counters.bytes_in_use);
}

template <typename Body>
void OnCommunicators(Body body, fake_gpu::Machine machine = {}) {
  auto comms = fake_gpu::NewCommunicators(kRanks, machine);
  OnRanks(kRanks, [&](int rank) {
    Runtime::Source process;
    body(process, comms[rank], rank);
  });
  CheckAllIsFreed();
  for (ncclComm_t comm : comms) fake_gpu::Destroy(comm);
}
