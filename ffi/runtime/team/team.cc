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

void Team::Initialize(const KernelCall& call, Buffers buffers, const Capture& capture, uint64_t run,
                      CUstream stream) {
  std::lock_guard lock(mutex_);
  if (TakesDeviceRoute(stream)) {
    return device_route_->Initialize(call, buffers, capture, run, stream);
  }
  if (call.collective->host_call.empty()) {
    Fail("it needs its peers' memory, but ", *group_.why_no_device_route,
         ". With NCCL_WIN_ENABLE=0 in the environment, jax_ext's fused operations run unfused");
  }
  if (!host_route_) host_route_.emplace(device_, group_.comm);
  if (!std::exchange(group_.has_announced_route, true)) {
    std::fprintf(stderr, "jax_ext: a group's collectives use NCCL's host API: %s\n",
                 group_.why_no_device_route->c_str());
  }
  if (capture.IsStale({&*host_route_})) Fail(Capture::kStale);
  host_route_->Initialize(call, buffers, stream);
}

void Team::Launch(const KernelCall& call, Buffers buffers, Capture& capture, CUstream stream) {
  std::lock_guard lock(mutex_);
  const bool capturing = cuda::IsCapturing(stream);
  counters.captured_calls += capturing;
  if (device_route_) {
    return device_route_->Launch(call, buffers, capturing ? &capture : nullptr, stream);
  }
  // With multimem, NCCL registers a captured call's buffers on all ranks together, and would hang.
  if (capturing && group_.properties.multimemSupport) {
    Fail("NCCL's host API cannot run in a command buffer here; set NCCL_WIN_ENABLE=0 in the ",
         "environment to keep it out. It is used because ", *group_.why_no_device_route);
  }
  if (capturing) capture = {&host_route_.value()};
  if (!capturing) CheckSameStream(stream, host_route_.value().stream());
  host_route_.value().Launch(call, buffers, stream);
}

void Team::RegisterSegment(void* address, CUstream stream) {
  std::lock_guard lock(mutex_);
  if (TakesDeviceRoute(stream)) device_route_->RegisterSegment(address, NewRun(), stream);
}

void Team::ForgetSegment(uint64_t tag) {
  std::lock_guard lock(mutex_);
  if (device_route_) device_route_->ForgetSegment(tag);
}

}  // namespace jax_ext
