// Runs collective kernels for a group whose GPUs can map each other's memory.
#pragma once

#include <set>

#include "ffi/runtime/memory/heap_index.h"
#include "ffi/runtime/team/capture.h"
#include "ffi/runtime/team/team_launcher.h"

namespace jax_ext {

class DeviceRoute {
 public:
  // The group must have its exchange.
  DeviceRoute(Device& device, Group& group, const HeapIndex& heap_index, CUstream stream);

  // Collective. For a group's first use, when the ranks cannot rendezvous yet.
  void Connect(std::unique_ptr<Memory> workspace);

  // See Team. After a fault that other ranks may not share, their next Initialize throws too.
  void Initialize(const KernelCall& call, Buffers buffers, const Capture& capture, uint64_t run,
                  CUstream stream);
  // `capture` is null unless the stream is capturing.
  void Launch(const KernelCall& call, Buffers buffers, Capture* capture,
              Connection::Channel channel, CUstream stream);
  // After Initialize, for a call that NCCL will make in the switch.
  void RegisterForNccl(Buffers buffers);
  void RegisterSegment(void* address, uint64_t run, CUstream stream);
  void ForgetSegment(uint64_t tag);

 private:
  // What keeps a rank from making a call.
  enum Need : uint64_t { kNothing, kNewProgram, kWindow, kVariant, kConnection };

  struct Message {
    uint64_t fingerprint;
    Need need;
    WindowTable::Place place;
    uint64_t heap_windows;  // A hash of their tags.
  };

  // Null stands for the registration of a segment.
  void Select(const KernelCall* call);
  void Join(const Capture& capture, uint64_t run, CUstream stream, auto then);
  [[noreturn]] void FailOutOfStep(Need need);
  [[noreturn]] void RefuseMultimem() const;
  void Reconnect();
  void DropWindows();
  void AgreeOnHeapWindows();
  void WithRoom(auto body);
  void CheckRoom(size_t bytes);
  Window Register(const Allocation& allocation);
  void CreateDeviceComm();
  void CreateReceiveBuffers();
  Need FindNeed(const Capture& capture);
  void ShareBuffers(const KernelCall& call, Buffers buffers);
  SharedLayout Share(void* buffer, bool symmetric);
  SharedLayout ShareFromXla(void* buffer);
  SharedLayout ShareFromHeap(void* buffer);
  Message NewMessage(Need need, WindowTable::Place place = {}) const {
    return {fingerprint_, need, place, heap_windows_hash_};
  }
  std::array<Message, kMaxRanks> Rendezvous(Need need, WindowTable::Place place = {});
  std::vector<uint64_t> Gather(uint64_t word);
  WindowTable::Backend WindowBackend();

  Device& device_;
  Group& group_;
  const HeapIndex& heap_index_;
  const int rank_, size_;

  TeamLauncher launcher_;
  std::optional<Connection> connection_;
  std::optional<WindowTable> xla_windows_;
  std::map<uint64_t, Window> heap_windows_;  // By segment tag.
  uint64_t heap_windows_hash_ = 0;
  std::set<uint64_t> agreed_;  // The fingerprints of calls that need no further rendezvous.

  // The run at hand. Its program keeps the calls alive.
  uint64_t run_ = 0;
  uint64_t pass_ = 0;  // Counts the times that a run's buffers were shared from the start.
  std::vector<std::pair<const KernelCall*, std::vector<void*>>> shared_in_run_;

  // The call at hand.
  const KernelCall* call_ = nullptr;
  uint64_t fingerprint_ = 0;
  Connection::Variant variant_;
  CUstream stream_;
};

}  // namespace jax_ext
