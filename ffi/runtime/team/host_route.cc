#include "ffi/runtime/team/host_route.h"

#include <algorithm>

#include "ffi/runtime/base/counters.h"
#include "ffi/runtime/cuda/fault_reporter.h"
#include "ffi/runtime/team/compare_calls.h"

namespace jax_ext {
namespace {

using detail::FaultMessage;

enum Pattern : int64_t { kAllReduce, kReduceScatter, kAllGather, kAllToAll, kPermute };

// In the cubin of every built-in reduction: see ffi/kernels/collectives/elements.cuh.
constexpr std::string_view kConvert = "jax_ext_convert";
constexpr size_t kStagingBytes = 32 << 20, kWideBytes = 4;

int Ask(ncclComm_t comm, const auto& function) {
  int answer;
  nccl::Check(comm, function, comm, &answer);
  return answer;
}

const auto& Reducer(const auto& request) {
  return request.pattern == kAllReduce ? nccl::api().all_reduce : nccl::api().reduce_scatter;
}

}  // namespace

struct HostRoute::HostCall {
  // One for each of the call's arrays.
  static std::vector<HostCall> Read(Words words, Buffers buffers, int ranks, CUstream stream) {
    const size_t count = buffers.size() / 2, each = 5 + (words[0] == kPermute ? ranks : 0);
    if (words.size() != count * each || words[0] < kAllReduce || words[0] > kPermute) {
      Fail("the stored host call is malformed");
    }
    std::vector<HostCall> calls;
    for (size_t at = 0; at < count; ++at, words = words.subspan(each)) {
      calls.push_back({words[0], size_t(words[1]), ncclDataType_t(words[2]), ncclRedOp_t(words[3]),
                       size_t(words[4] % 256), int(words[4] / 256), words.subspan(5, each - 5),
                       static_cast<std::byte*>(buffers[at]),
                       static_cast<std::byte*>(buffers[count + at]), stream});
    }
    return calls;
  }

  int64_t pattern;
  size_t count;  // Of elements in one rank's chunk.
  ncclDataType_t type;
  ncclRedOp_t op;
  size_t narrow_bytes;  // Of an element that must be converted to `type`, or 0.
  int element;          // Its type, as the kernel numbers them.
  Words destinations;
  std::byte *from, *to;
  CUstream stream;
};

HostRoute::HostRoute(Device& device, ncclComm_t comm)
    : device_(device),
      comm_(comm),
      rank_(Ask(comm, nccl::api().rank)),
      size_(Ask(comm, nccl::api().ranks)),
      fault_message_(device.faults().NewMessage(rank_)),
      compare_calls_(device.Load(
          {kCompareCallsSymbol, kCompareCallsPtx, kCompareCallsSymbol, 0, kCompareCallsSymbol})),
      calls_(&device, Memory::kDevice, size_ * sizeof(uint64_t), counters.workspace_bytes),
      watchdog_(device, *fault_message_, [this](CUstream stream) {
        uint64_t zero = 0;
        std::vector<void*> nulls(6, &zero);
        compare_calls_.Launch({}, nulls.data(), stream);
      }) {}

void HostRoute::Initialize(const KernelCall& call, Words words, Buffers buffers, CUstream stream) {
  if (stream_ && stream_ != stream) cuda::Check(cuda::driver().synchronize_context);
  stream_ = stream;
  watchdog_.set_timeout(Timeout());
  device_.faults().Remember(fault_message_, call.collective->fingerprint, call.name);
  if (std::ranges::none_of(HostCall::Read(words, buffers, size_, nullptr), &HostCall::narrow_bytes))
    return;
  call.LoadSibling(device_, kConvert);
  if (!staging_)
    staging_.emplace(&device_, Memory::kDevice, kStagingBytes, counters.workspace_bytes);
}

void HostRoute::Launch(const KernelCall& call, Words words, Buffers buffers, CUstream stream) {
  const auto requests = HostCall::Read(words, buffers, size_, stream);
  watchdog_.Watch(stream, call.collective->fingerprint, [&] {
    CompareCalls(call.collective->fingerprint, stream);
    // NCCL makes one launch of a group, whose end reports the first error inside it.
    nccl::Check(comm_, nccl::api().group_start);
    for (const HostCall& request : requests) {
      if (request.pattern == kAllToAll || request.pattern == kPermute) {
        SendAndReceive(request);
      } else if (request.pattern == kAllGather) {
        nccl::api().all_gather(request.from, request.to, request.count, request.type, comm_,
                               stream);
      } else if (!request.narrow_bytes) {
        Reducer(request)(request.from, request.to, request.count, request.type, request.op, comm_,
                         stream);
      }
    }
    nccl::Check(comm_, nccl::api().group_end);
    for (const HostCall& request : requests) {
      if (request.narrow_bytes) ReduceWidened(request, call.LoadSibling(device_, kConvert));
    }
  });
  ++counters.host_calls;
}

// NCCL takes each rank's sizes on trust. This exchange has one size, whatever the ranks call, and
// it is on the stream, so that it also covers a graph's replays and the branches of a `cond`.
void HostRoute::CompareCalls(uint64_t fingerprint, CUstream stream) {
  auto* calls = reinterpret_cast<uint64_t*>(calls_.data());
  cuda::Write(calls + rank_, fingerprint, stream);
  nccl::Check(comm_, nccl::api().all_gather, calls + rank_, calls, sizeof fingerprint, ncclUint8,
              comm_, stream);
  int ranks = size_;
  FaultMessage* message = fault_message_;
  uint64_t fault = fingerprint << FaultMessage::kCallShift | FaultMessage::kOtherCall;
  uint64_t blame = 1 << FaultMessage::kPeerShift;
  void* parameters[] = {&calls, &ranks, &fingerprint, &message, &fault, &blame};
  compare_calls_.Launch({}, parameters, stream);
}

// NCCL would round 16-bit sums at every hop, and drop NaN from a maximum.
void HostRoute::ReduceWidened(const HostCall& request, const LoadedKernel& convert) {
  const bool scatters = request.pattern == kReduceScatter;
  std::byte* const staging = staging_->data();
  const unsigned chunks = scatters ? size_ : 1;
  const size_t step = kStagingBytes / kWideBytes / chunks / 256 * 256;
  for (size_t done = 0; done < request.count; done += step) {
    size_t count = std::min(step, request.count - done), stride = request.count;
    int element = request.element;  // A kernel of format 1 has one type, and does not take it.
    auto run = [&](std::byte* narrow, std::byte* wide, unsigned rows, bool widen) {
      constexpr unsigned kThreads = 256;
      narrow += done * request.narrow_bytes;
      void* parameters[] = {&narrow, &wide, &count, &stride, &widen, &element};
      unsigned blocks = (count + 4 * kThreads - 1) / (4 * kThreads);
      convert.Launch({.grid = {blocks, rows, 1}, .block = {kThreads, 1, 1}}, parameters,
                     request.stream);
    };
    std::byte* result = staging + (scatters ? rank_ * count * kWideBytes : 0);
    run(request.from, staging, chunks, true);
    nccl::Check(comm_, Reducer(request), staging, result, count, request.type, request.op, comm_,
                request.stream);
    run(request.to, result, 1, false);
  }
}

void HostRoute::SendAndReceive(const HostCall& request) {
  const bool to_all = request.pattern == kAllToAll;
  if (!to_all && !std::ranges::count(request.destinations, rank_)) {
    cuda::Zero(request.to, request.count, request.stream);
  }
  for (int peer = 0; peer < size_; ++peer) {
    size_t offset = to_all ? peer * request.count : 0;
    if (to_all || request.destinations[rank_] == peer) {
      nccl::api().send(request.from + offset, request.count, request.type, peer, comm_,
                       request.stream);
    }
    if (to_all || request.destinations[peer] == rank_) {
      nccl::api().receive(request.to + offset, request.count, request.type, peer, comm_,
                          request.stream);
    }
  }
}

}  // namespace jax_ext
