#include "ffi/runtime/team/team.h"

#include <unistd.h>

#include <cstdio>
#include <utility>

#include "ffi/runtime/team/reach.h"

namespace jax_ext {
namespace {

constexpr auto kHowToDoWithout =
    ". Across hosts, a kernel of your own needs Team(..., gin=). With NCCL_WIN_ENABLE=0 in the "
    "environment, jax_ext's fused operations run unfused";

std::string ExchangeName(const Group& group) {
  static std::atomic<int> lone_ranks;
  if (group.comm) return Concat("/jax_ext-", group.properties.commHash);
  return Concat("/jax_ext-", getpid(), "-", lone_ranks++);
}

std::span<const int64_t> HostCalls(const KernelCall& call, bool in_switch) {
  return in_switch ? call.collective->switch_call : call.collective->host_call;
}

}  // namespace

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
    group_.lacks_only_exchange = true;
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

Team::Route Team::RouteOf(const KernelCall& call) const {
  if (call.collective->is_wide || !device_route_) return WhyOnlyHost(call) ? kHost : kStaged;
  const bool in_switch = group_.properties.multimemSupport && !call.collective->switch_call.empty();
  return in_switch ? kSwitch : kDevice;
}

// For a call that does not take the device route.
std::optional<std::string> Team::WhyOnlyHost(const KernelCall& call) const {
  const auto& collective = *call.collective;
  if (collective.only_host) return "that is expected to be faster";
  if (collective.is_wide) return WhyNotStaged(group_.properties, call);
  // Staging a built-in's large arrays would take memory that NCCL's own kernels do not need.
  const bool suits =
      collective.can_stage && (collective.host_call.empty() || !collective.shares_buffers);
  return group_.lacks_only_exchange && suits ? std::nullopt : group_.why_no_device_route;
}

void Team::CheckCanStage(const KernelCall& call) const {
  if (!call.collective->needs_multimem.empty()) {
    Fail("a buffer is Shared with multimem=True, which takes a team of up to ", kMaxRanks,
         " GPUs with one /dev/shm and without gin; leave the option out");
  }
  const auto [x, y, z] = call.shape.block;
  if (int(x * y * z) < group_.near_size()) {
    Fail("block has ", x * y * z, " threads, but a barrier takes one for each of the ",
         group_.near_size(), " ranks that reach each other by pointer; use more threads");
  }
}

void Team::Initialize(const KernelCall& call, Buffers buffers, Capture& capture, uint64_t run,
                      CUstream stream, const Lockstep::Rank& in_step) {
  std::lock_guard lock(mutex_);
  stream_ = stream;
  if (!call.collective->is_wide) TakesDeviceRoute(stream);
  const Route route = RouteOf(call);
  // Such checks fail on all ranks alike, so the group can go on.
  if (route != kHost) device_.CheckAllBlocksResident(call.Load(device_), call.shape);
  if (route == kStaged) {
    CheckCanStage(call);
    if (!staged_route_) staged_route_.emplace(device_, group_, heap_index_);
    return staged_route_->Initialize(call, buffers, capture, run, stream, in_step);
  }
  if (route != kHost) {
    device_route_->Initialize(call, buffers, capture, run, stream);
    capture.has_run = true;
    if (route == kDevice) return;
    device_route_->RegisterForNccl(buffers.first(buffers.size() / 2));
  } else if (call.collective->host_call.empty()) {
    Fail("it needs its peers' memory, but ", *WhyOnlyHost(call),
         call.collective->is_wide ? "" : kHowToDoWithout);
  } else if (!call.collective->only_host && !std::exchange(group_.has_announced_route, true)) {
    std::fprintf(stderr, "jax_ext: a group's collectives use NCCL's host API: %s\n",
                 WhyOnlyHost(call)->c_str());
  }
  if (!host_route_) host_route_.emplace(device_, group_.comm);
  if (capture.IsStale(&*host_route_)) Fail(Capture::kStale);
  host_route_->Initialize(call, HostCalls(call, route == kSwitch), buffers, stream);
}

void Team::Launch(const KernelCall& call, Buffers buffers, Capture& capture, LaunchOrder& order,
                  CUstream stream) {
  std::lock_guard lock(mutex_);
  const Route route = RouteOf(call);
  const bool by_nccl = route == kHost || route == kSwitch;
  auto launch = [&](Capture* captured, Connection::Channel channel) {
    if (route == kDevice) return device_route_->Launch(call, buffers, captured, channel, stream);
    if (route == kStaged)
      return staged_route_.value().Launch(call, buffers, captured, channel, stream);
    if (captured) captured->Set(&host_route_.value());
    host_route_.value().Launch(call, HostCalls(call, route == kSwitch), buffers, stream);
  };
  // A program whose calls could overlap keeps them out of graphs. So these are on its own stream.
  if (cuda::IsCapturing(stream)) {
    ++counters.captured_calls;
    // With multimem, NCCL registers a captured call's buffers on all ranks together, and would
    // hang.
    if (by_nccl && group_.properties.multimemSupport) {
      Fail("NCCL's host API cannot run in a command buffer here; set NCCL_WIN_ENABLE=0 in the ",
           "environment to keep it out. It is used because ",
           route == kHost ? *WhyOnlyHost(call) : "the call reduces in the switch");
    }
    return launch(&capture, Connection::kOwnStream);
  }
  const bool is_aside = stream != stream_;
  counters.calls_aside += is_aside;
  counters.switch_calls += route == kSwitch;
  // A communicator takes one of NCCL's calls at a time.
  const bool runs_alone = by_nccl || device_.IsCrowdedBy(call.shape) ||
                          (route == kStaged && StagedRoute::RunsAlone(call));
  order.Enqueue(stream, is_aside, runs_alone,
                [&] { launch(nullptr, is_aside ? Connection::kAside : Connection::kOwnStream); });
}

bool Team::Leave() {
  if (staged_route_ && staged_route_->IsConnected()) return false;
  return !group_.exchange || group_.exchange->Leave();
}

void Team::RegisterSegment(void* address, CUstream stream) {
  std::lock_guard lock(mutex_);
  if (TakesDeviceRoute(stream)) device_route_->RegisterSegment(address, NewRun(), stream);
}

void Team::ForgetSegment(uint64_t tag) {
  std::lock_guard lock(mutex_);
  if (device_route_) device_route_->ForgetSegment(tag);
  if (staged_route_) staged_route_->ForgetSegment(tag);
}

}  // namespace jax_ext
