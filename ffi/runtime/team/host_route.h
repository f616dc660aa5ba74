// Runs the built-in collectives through NCCL's host API, for groups that the device API cannot
// serve. The `host_call` attribute says how; see docs/design/program-format.md.
#pragma once

#include "ffi/runtime/cuda/kernel_call.h"
#include "ffi/runtime/nccl/api.h"
#include "ffi/runtime/team/watchdog.h"

namespace jax_ext {

class HostRoute {
 public:
  HostRoute(Device& device, ncclComm_t comm);

  // See Team.
  void Initialize(const KernelCall& call, Buffers buffers, CUstream stream);
  void Launch(const KernelCall& call, Buffers buffers, CUstream stream);

  CUstream stream() const { return stream_; }

 private:
  struct HostCall;

  void CompareCalls(uint64_t fingerprint, CUstream stream);
  void Reduce(const HostCall& request, const void* from, void* to, size_t count);
  void ReduceWidened(const HostCall& request, const LoadedKernel& convert);
  void SendAndReceive(const HostCall& request);

  Device& device_;
  ncclComm_t comm_;
  const int rank_, size_;
  detail::FaultMessage* const fault_message_;
  const LoadedKernel& compare_calls_;
  Memory calls_;  // Each rank's fingerprint.
  std::optional<Memory> staging_;
  CUstream stream_ = nullptr;  // Of the latest run.
  Watchdog watchdog_;
};

}  // namespace jax_ext
