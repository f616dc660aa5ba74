// Runs the built-in collectives through NCCL's host API, for groups that the device API cannot
// serve, and for reductions in the switch. docs/design/program-format.md has what a call says.
#pragma once

#include "ffi/runtime/team/stream_exchange.h"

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

  void ReduceWidened(const HostCall& request, const LoadedKernel& convert);
  void SendAndReceive(const HostCall& request);

  Device& device_;
  ncclComm_t comm_;
  std::optional<Memory> staging_;
  StreamExchange exchange_;
  const int rank_, size_;
};

}  // namespace jax_ext
