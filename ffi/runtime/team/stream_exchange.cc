#include "ffi/runtime/team/stream_exchange.h"

#include "ffi/runtime/cuda/fault_reporter.h"
#include "ffi/runtime/team/compare_calls.h"

namespace jax_ext {
namespace {

using detail::FaultMessage;

int Ask(ncclComm_t comm, const auto& function) {
  int answer;
  nccl::Check(comm, function, comm, &answer);
  return answer;
}

}  // namespace

StreamExchange::StreamExchange(Device& device, ncclComm_t comm, Seconds slack)
    : device_(device),
      comm_(comm),
      rank_(Ask(comm, nccl::api().rank)),
      size_(Ask(comm, nccl::api().ranks)),
      slack_(slack),
      fault_message_(device.faults().NewMessage(rank_)),
      compare_calls_(device.Load(
          {kCompareCallsSymbol, kCompareCallsPtx, kCompareCallsSymbol, 0, kCompareCallsSymbol})),
      words_(&device, Memory::kDevice, size_ * sizeof(uint64_t), counters.workspace_bytes),
      watchdog_(device, *fault_message_, [this](CUstream stream) {
        uint64_t zero = 0;
        std::vector<void*> nulls(6, &zero);
        compare_calls_.Launch({}, nulls.data(), stream);
      }) {}

void StreamExchange::Initialize(const KernelCall& call, CUstream stream) {
  if (stream_ && stream_ != stream) cuda::Check(cuda::driver().synchronize_context);
  stream_ = stream;
  watchdog_.set_timeout(Timeout() + slack_);
  device_.faults().Remember(fault_message_, call.collective->fingerprint, call.name);
}

void StreamExchange::Watch(const KernelCall& call, CUstream stream,
                           const std::function<void()>& enqueue) {
  watchdog_.Watch(stream, call.collective->fingerprint, enqueue);
}

void StreamExchange::Enqueue(uint64_t word, CUstream stream) {
  auto* words = reinterpret_cast<uint64_t*>(words_.data());
  cuda::Write(words + rank_, word, stream);
  nccl::Check(comm_, nccl::api().all_gather, words + rank_, words, sizeof word, ncclUint8, comm_,
              stream);
}

void StreamExchange::Compare(const KernelCall& call, uint64_t word, CUstream stream) {
  Enqueue(word, stream);
  void* words = words_.data();
  int ranks = size_;
  FaultMessage* message = fault_message_;
  uint64_t fault =
      call.collective->fingerprint << FaultMessage::kCallShift | FaultMessage::kOtherCall;
  uint64_t blame = 1 << FaultMessage::kPeerShift;
  void* parameters[] = {&words, &ranks, &word, &message, &fault, &blame};
  compare_calls_.Launch({}, parameters, stream);
}

std::vector<uint64_t> StreamExchange::Gather(const KernelCall& call, uint64_t word, CUstream stream,
                                             const Lockstep::Rank& in_step) {
  ++counters.rendezvous;
  in_step.Together([&] { Watch(call, stream, [&] { Enqueue(word, stream); }); });
  cuda::Synchronize(stream);
  std::vector<uint64_t> words(size_);
  CopyOrZero(&device_, words.data(), words_.data(), size_ * sizeof word);
  return words;
}

}  // namespace jax_ext
