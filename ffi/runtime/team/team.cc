#include "ffi/runtime/team/team.h"

#include <unistd.h>

#include <cstdio>
#include <utility>

namespace jax_ext {
namespace {

std::string ExchangeName(const Group& group) {
  static std::atomic<int> lone_ranks;
  if (group.comm) return Concat("/jax_ext-", group.properties.commHash);
  return Concat("/jax_ext-", getpid(), "-", lone_ranks++);
}

}  // namespace

std::optional<std::string> WhyNoDeviceApi(const ncclCommProperties& has) {
  if (auto reason = nccl::WhyOlderThan(nccl::kDeviceApiVersion)) return reason;
  if (has.deviceApiSupport && has.nLsaTeams == 1 && has.nRanks <= kMaxRanks) return std::nullopt;
  return Concat("NCCL's device API cannot reach all ", has.nRanks, " ranks. It needs up to ",
                kMaxRanks, " GPUs on one host, with peer access and without NCCL_WIN_ENABLE=0 ",
                "or NCCL_CUMEM_ENABLE=0");
}

uint64_t Team::NewRun() {
  static std::atomic<uint64_t> runs;
  return ++runs;
}

bool Team::TakesDeviceRoute(CUstream stream) {
  if (group_.failed_set_up) std::rethrow_exception(group_.failed_set_up);
  if (!group_.exchange && !group_.why_no_device_route) ChooseRoute(stream);
  if (group_.why_no_device_route) return false;
  if (!device_route_) device_route_.emplace(device_, group_, heap_index_, stream);
  return true;
}

void Team::ChooseRoute(CUstream stream) try {
  if (group_.comm && (group_.why_no_device_route = WhyNoDeviceApi(group_.properties))) return;
  group_.exchange.emplace(ExchangeName(group_), group_.properties.rank, group_.properties.nRanks);
  device_route_.emplace(device_, group_, heap_index_, stream)
      .Connect(Connection::NewWorkspace(device_, group_));
  // Connecting took every rank, so each has opened its exchange by now.
  if (!group_.exchange->Seal()) {
    Fail<NoDeviceApi>("the ranks do not share /dev/shm; give their containers one IPC namespace");
  }
} catch (const NoDeviceApi& error) {
  group_.why_no_device_route = error.what();
  device_route_.reset();
  group_.exchange.reset();
} catch (...) {
  // The other ranks got further, so a second attempt would be out of step with them.
  group_.failed_set_up = std::current_exception();
  device_route_.reset();
  group_.exchange.reset();
  throw;
}

bool Team::TakesHostRoute(const KernelCall& call) const {
  return !device_route_ ||
         (group_.properties.multimemSupport && !call.collective->switch_call.empty());
}

std::span<const int64_t> Team::HostCalls(const KernelCall& call) const {
  return device_route_ ? call.collective->switch_call : call.collective->host_call;
}

void Team::Initialize(const KernelCall& call, Buffers buffers, Capture& capture, uint64_t run,
                      CUstream stream) {
  std::lock_guard lock(mutex_);
  stream_ = stream;
  if (TakesDeviceRoute(stream)) {
    device_route_->Initialize(call, buffers, capture, run, stream);
    capture.has_run = true;
    if (!TakesHostRoute(call)) return;
    device_route_->RegisterForNccl(buffers.first(buffers.size() / 2));
  } else if (call.collective->host_call.empty()) {
    Fail("it needs its peers' memory, but ", *group_.why_no_device_route,
         ". With NCCL_WIN_ENABLE=0 in the environment, jax_ext's fused operations run unfused");
  } else if (!std::exchange(group_.has_announced_route, true)) {
    std::fprintf(stderr, "jax_ext: a group's collectives use NCCL's host API: %s\n",
                 group_.why_no_device_route->c_str());
  }
  if (!host_route_) host_route_.emplace(device_, group_.comm);
  if (capture.IsStale(&*host_route_)) Fail(Capture::kStale);
  host_route_->Initialize(call, HostCalls(call), buffers, stream);
}

void Team::Launch(const KernelCall& call, Buffers buffers, Capture& capture, LaunchOrder& order,
                  CUstream stream) {
  std::lock_guard lock(mutex_);
  if (cuda::IsCapturing(stream)) return LaunchInGraph(call, buffers, capture, stream);
  const bool is_aside = stream != stream_, takes_host_route = TakesHostRoute(call);
  counters.calls_aside += is_aside;
  counters.switch_calls += takes_host_route && device_route_;
  // A communicator takes one of NCCL's calls at a time.
  const bool runs_alone = takes_host_route || device_.IsCrowdedBy(call.shape);
  order.Enqueue(stream, is_aside, runs_alone, [&] {
    if (takes_host_route) return host_route_.value().Launch(call, HostCalls(call), buffers, stream);
    const auto channel = is_aside ? Connection::kAside : Connection::kOwnStream;
    device_route_->Launch(call, buffers, nullptr, channel, stream);
  });
}

// A program whose calls could overlap keeps them out of graphs. So these are all on its own stream.
void Team::LaunchInGraph(const KernelCall& call, Buffers buffers, Capture& capture,
                         CUstream stream) {
  ++counters.captured_calls;
  if (!TakesHostRoute(call)) {
    return device_route_->Launch(call, buffers, &capture, Connection::kOwnStream, stream);
  }
  // With multimem, NCCL registers a captured call's buffers on all ranks together, and would hang.
  if (group_.properties.multimemSupport) {
    Fail("NCCL's host API cannot run in a command buffer here; set NCCL_WIN_ENABLE=0 in the ",
         "environment to keep it out. It is used because ",
         group_.why_no_device_route.value_or("the call reduces in the switch"));
  }
  capture.Set(&host_route_.value());
  host_route_->Launch(call, HostCalls(call), buffers, stream);
}

bool Team::Leave() { return !group_.exchange || group_.exchange->Leave(); }

void Team::RegisterSegment(void* address, CUstream stream) {
  std::lock_guard lock(mutex_);
  if (TakesDeviceRoute(stream)) device_route_->RegisterSegment(address, NewRun(), stream);
}

void Team::ForgetSegment(uint64_t tag) {
  std::lock_guard lock(mutex_);
  if (device_route_) device_route_->ForgetSegment(tag);
}

}  // namespace jax_ext
