// Launches collective kernels with their `Team`, and with tables of their peers' buffers.
#pragma once

#include <deque>

#include "ffi/runtime/cuda/fault_reporter.h"
#include "ffi/runtime/team/connection.h"
#include "ffi/runtime/team/peer_tables.h"

namespace jax_ext {

// Graphs refer to what it holds, so it outlasts a connection.
class TeamLauncher final : private Peers {
 public:
  // Where a buffer is on all ranks: a page for each kMaxRanks of them.
  using Share = std::function<std::vector<SharedLayout>(size_t buffer)>;

  TeamLauncher(Device& device, const Group& group);

  // So that a fault can name its kernel.
  void Remember(const KernelCall& call);
  // Brings the tables of the call's shared buffers up to date. `pass` is as for PeerTables.
  void Publish(const KernelCall& call, Buffers buffers, bool multimem, uint64_t pass,
               CUstream stream, const Share& share);
  void Launch(const KernelCall& call, Buffers buffers, bool multimem,
              Connection::Metadata& metadata, CUstream stream);

 private:
  std::span<const std::byte> Metadata() const override;
  const void* Table(void* address, const TensorMapFields* map) const override;

  Device& device_;
  const int size_;
  detail::FaultMessage* const fault_message_;
  std::deque<Memory> table_chunks_;
  PeerTables tables_;

  // Of the call at hand.
  CUstream stream_ = nullptr;
  bool multimem_ = false;
  const Connection::Metadata* launched_ = nullptr;
};

}  // namespace jax_ext
