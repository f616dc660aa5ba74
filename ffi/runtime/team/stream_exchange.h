// An all-gather of one word through NCCL's host API, which reaches ranks wherever they are. It
// has one size whatever the ranks call, and it is on their streams, under a watchdog.
#pragma once

#include "ffi/runtime/cuda/kernel_call.h"
#include "ffi/runtime/nccl/api.h"
#include "ffi/runtime/team/lockstep.h"
#include "ffi/runtime/team/watchdog.h"

namespace jax_ext {

class StreamExchange {
 public:
  // The watchdog waits `slack` longer than the timeout.
  StreamExchange(Device& device, ncclComm_t comm, Seconds slack = {});

  int rank() const { return rank_; }
  int size() const { return size_; }

  // In every run, before the others.
  void Initialize(const KernelCall& call, CUstream stream);

  // Ends the context if the work that `enqueue` puts on `stream` outlasts the timeout.
  void Watch(const KernelCall& call, CUstream stream, const std::function<void()>& enqueue);

  // Inside Watch. Ends the context, when the stream gets there, if the ranks' words differ.
  void Compare(const KernelCall& call, uint64_t word, CUstream stream);

  // In Initialize. Waits for the stream.
  std::vector<uint64_t> Gather(const KernelCall& call, uint64_t word, CUstream stream,
                               const Lockstep::Rank& in_step);

 private:
  void Enqueue(uint64_t word, CUstream stream);

  Device& device_;
  ncclComm_t comm_;
  const int rank_, size_;
  const Seconds slack_;
  detail::FaultMessage* const fault_message_;
  const LoadedKernel& compare_calls_;
  Memory words_;
  CUstream stream_ = nullptr;  // Of the latest run.
  Watchdog watchdog_;
};

}  // namespace jax_ext
