// Runs the built-in collectives through NCCL's host API, for groups that the device API cannot
// serve. The `host_call` attribute says how; see "Program format" in docs/architecture.md.
#pragma once

#include "ffi/runtime/cuda/kernel_call.h"
#include "ffi/runtime/nccl/api.h"
#include "ffi/runtime/team/watchdog.h"

namespace jax_ext {

class HostRoute {
 public:
  HostRoute(Device& device, nccl::Comm comm);

  // See Team.
  void Initialize(const KernelCall& call, Buffers buffers, cuda::Stream stream);
  void Launch(const KernelCall& call, Buffers buffers, cuda::Stream stream);

  cuda::Stream stream() const { return stream_; }

 private:
  struct HostCall;

  void CompareCalls(uint64_t fingerprint, cuda::Stream stream);
  void Reduce(const HostCall& request, const void* from, void* to, size_t count);
  void ReduceWidened(const HostCall& request, const LoadedKernel& convert);
  void SendAndReceive(const HostCall& request);

  Device& device_;
  nccl::Comm comm_;
  const int rank_, size_;
  detail::FaultMessage* const fault_message_;
  const LoadedKernel& compare_calls_;
  Memory calls_;  // Each rank's fingerprint.
  std::optional<Memory> staging_;
  cuda::Stream stream_ = nullptr;  // Of the latest run.
  Watchdog watchdog_;
};

}  // namespace jax_ext
