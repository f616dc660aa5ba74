// Runs collective kernels for a group whose GPUs can map each other's memory.
#pragma once

#include <deque>

#include "ffi/runtime/capture.h"
#include "ffi/runtime/connection.h"
#include "ffi/runtime/fault_reporter.h"
#include "ffi/runtime/heap_index.h"
#include "ffi/runtime/kernel_call.h"
#include "ffi/runtime/peer_tables.h"

namespace jax_ext {

class DeviceRoute final : private Peers {
 public:
  // The group must have its exchange.
  DeviceRoute(Device& device, Group& group, const HeapIndex& heap_index, cuda::Stream stream);

  // Collective. For a group's first use, when the ranks cannot meet yet.
  void Connect(std::unique_ptr<Memory> workspace);

  // See Team. After a fault that other ranks may not share, their next Initialize throws too.
  void Initialize(const KernelCall& call, Buffers buffers, const Capture& capture, uint64_t run,
                  cuda::Stream stream);
  // `capture` is null unless the stream is capturing.
  void Launch(const KernelCall& call, Buffers buffers, Capture* capture, cuda::Stream stream);
  void RegisterSegment(void* address, uint64_t run, cuda::Stream stream);
  void ForgetSegment(uint64_t tag);

 private:
  // What keeps a rank from making a call.
  enum Need : uint64_t { kNothing, kNewProgram, kWindow, kDeviceComm, kConnection };

  struct Note {
    uint64_t call;
    Need need;
    WindowTable::Place place;
    uint64_t heap_windows;  // A hash of their tags.
  };

  std::span<const std::byte> Metadata() const override;
  const void* Table(void* address, const TensorMapFields* map) const override;

  void Select(uint64_t fingerprint, int nccl_version);
  void Join(const Capture& capture, uint64_t run, cuda::Stream stream, auto then);
  void Reconnect();
  void DropHeapWindows();
  Need FindNeed(const Capture& capture);
  void ShareBuffers(const KernelCall& call, Buffers buffers);
  SharedLayout Share(void* buffer, bool symmetric);
  SharedLayout ShareFromXla(void* buffer);
  SharedLayout ShareFromHeap(void* buffer);
  void Publish(const PeerTables::Key& key, std::span<const uint64_t> content);
  std::array<Note, kMaxRanks> Meet(Need need, WindowTable::Place place = {});
  WindowTable::Backend WindowBackend();
  PeerTables::Backend TableBackend();

  Device& device_;
  Group& group_;
  const HeapIndex& heap_index_;
  const int rank_, size_;

  // Graphs refer to these, so they outlast a connection.
  FaultReporter faults_;
  std::deque<Memory> table_chunks_;
  PeerTables tables_;
  std::optional<Connection> connection_;
  std::optional<WindowTable> xla_windows_;
  std::map<uint64_t, Window> heap_windows_;  // By segment tag.
  uint64_t heap_windows_hash_ = 0;

  // The call at hand.
  uint64_t run_ = 0, fingerprint_ = 0;
  int nccl_version_ = 0;
  bool with_multimem_ = false;
  const Connection::Metadata* launched_ = nullptr;
  cuda::Stream stream_;
};

}  // namespace jax_ext
