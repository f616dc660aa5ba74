// Runs the built-in collectives through NCCL's host API, for groups that the device API cannot
// serve, and for reductions in the switch. docs/design/program-format.md has what a call says.
#pragma once

#include "ffi/runtime/cuda/kernel_call.h"
#include "ffi/runtime/nccl/api.h"
#include "ffi/runtime/team/watchdog.h"

namespace jax_ext {

class HostRoute {
 public:
  HostRoute(Device& device, ncclComm_t comm);

  using Words = std::span<const int64_t>;

  // See Team. `words` are the call's `host_call` or `switch_call`.
  void Initialize(const KernelCall& call, Words words, Buffers buffers, CUstream stream);
  void Launch(const KernelCall& call, Words words, Buffers buffers, CUstream stream);

 private:
  struct HostCall;

  void CompareCalls(uint64_t fingerprint, CUstream stream);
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
