#include "ffi/runtime/team/host_route.h"

#include <algorithm>

#include "ffi/runtime/base/counters.h"

namespace jax_ext {
namespace {

enum Pattern : int64_t { kAllReduce, kReduceScatter, kAllGather, kAllToAll, kPermute };

// In the cubin of every built-in reduction: see ffi/kernels/collectives/elements.cuh.
constexpr std::string_view kConvert = "jax_ext_convert";
constexpr size_t kStagingBytes = 32 << 20, kWideBytes = 4;

const auto& Reducer(const auto& request) {
  return request.pattern == kAllReduce ? nccl::api().all_reduce : nccl::api().reduce_scatter;
}

}  // namespace

struct HostRoute::HostCall {
  // One for each of the call's arrays, which come first among its buffers. Their results come last.
  static std::vector<HostCall> Read(Words words, Buffers buffers, int ranks, CUstream stream) {
    const size_t each = 5 + (words[0] == kPermute ? ranks : 0), count = words.size() / each;
    if (words.size() % each || 2 * count > buffers.size() || words[0] < kAllReduce ||
        words[0] > kPermute) {
      Fail("the stored host call is malformed");
    }
    std::vector<HostCall> calls;
    for (size_t at = 0; at < count; ++at, words = words.subspan(each)) {
      calls.push_back({words[0], size_t(words[1]), ncclDataType_t(words[2]), ncclRedOp_t(words[3]),
                       size_t(words[4] % 256), int(words[4] / 256), words.subspan(5, each - 5),
                       static_cast<std::byte*>(buffers[at]),
                       static_cast<std::byte*>(buffers[buffers.size() - count + at]), stream});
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
      exchange_(device, comm),
      rank_(exchange_.rank()),
      size_(exchange_.size()) {}

void HostRoute::Initialize(const KernelCall& call, Words words, Buffers buffers, CUstream stream) {
  exchange_.Initialize(call, stream);
  if (std::ranges::none_of(HostCall::Read(words, buffers, size_, nullptr), &HostCall::narrow_bytes))
    return;
  call.LoadSibling(device_, kConvert);
  if (!staging_)
    staging_.emplace(&device_, Memory::kDevice, kStagingBytes, counters.workspace_bytes);
}

void HostRoute::Launch(const KernelCall& call, Words words, Buffers buffers, CUstream stream) {
  const auto requests = HostCall::Read(words, buffers, size_, stream);
  exchange_.Watch(call, stream, [&] {
    // NCCL takes each rank's sizes on trust. On the stream, this also covers a graph's replays and
    // the branches of a `cond`.
    exchange_.Compare(call, call.collective->fingerprint, stream);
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
