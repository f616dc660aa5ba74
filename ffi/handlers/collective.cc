#include "ffi/handlers/call.h"
#include "ffi/handlers/communicators.h"
#include "ffi/handlers/handlers.h"

namespace jax_ext {
namespace {

// One run of a program on one device. It remembers its teams, because asking XLA for a
// communicator takes longer than a launch.
struct Run {
  int64_t id = 0;
  int32_t ordinal = -1;
  bool prepared = false;
  uint64_t number = 0;
  std::map<int64_t, Team*> teams;  // By communication id. The running program keeps them alive.
};

// XLA prepares all of a program's calls, then initializes and executes them, on one thread. That
// order tells runs apart where XLA's ids, which a caller may choose, do not.
Run& CurrentRun(ffi::RunId id, int32_t ordinal, bool preparing) {
  thread_local Run run;
  if (run.id != id.run_id || run.ordinal != ordinal || (preparing && run.prepared)) {
    run = {id.run_id, ordinal, false, Team::NewRun(), {}};
  }
  run.prepared = !preparing;
  return run;
}

ReplicaGroups Groups(const Call& call) {
  const auto& collective = call.site.kernel.collective.value();
  return {collective.groups, collective.group_size, collective.is_wide};
}

Team& GetTeam(const Call& call, Run& run, Device& device, Communicators xla) {
  Team*& team = run.teams[Groups(call).CommunicationId()];
  if (!team) team = &call.site.runtime->GetTeam(device, xla.Get(Groups(call)));
  return *team;
}

void Prepare(const Call& call, ffi::RunId id, int32_t ordinal, Communicators xla) {
  call.site.Prepare(call.site.runtime->GetDevice(ordinal));
  auto& teams = CurrentRun(id, ordinal, true).teams;
  auto request = [&](ReplicaGroups groups) {
    if (teams.try_emplace(groups.CommunicationId()).second) xla.Request(groups);
  };
  request(Groups(call));
  // Only so that XLA waits until all of the process's ranks have joined the call's Lockstep.
  const auto& collective = *call.site.kernel.collective;
  if (!collective.processes.empty()) request({collective.processes, collective.process_size});
}

void Initialize(const Call& call, ffi::RunId id, int32_t ordinal, Communicators xla,
                CUstream stream) {
  Device& device = call.site.runtime->GetDevice(ordinal);
  Device::Scope scope(device);
  Run& run = CurrentRun(id, ordinal, false);
  call.site.Initialize(GetTeam(call, run, device, xla), device, call.Addresses(), run.number,
                       stream);
}

void PrepareStart(const Call& call, ffi::RunId id, int32_t ordinal, Communicators xla) {
  call.site.runtime->GetDevice(ordinal).side_stream();
  Prepare(call, id, ordinal, xla);
}

void Execute(const Call& call, ffi::RunId id, int32_t ordinal, Communicators xla, CUstream stream) {
  Device& device = call.site.runtime->GetDevice(ordinal);
  Device::Scope scope(device);
  GetTeam(call, CurrentRun(id, ordinal, false), device, xla)
      .Launch(call.site.kernel, call.Addresses(), call.site.CaptureOn(device),
              device.launch_order(), stream);
}

void Start(const Call& call, ffi::RunId id, int32_t ordinal, Communicators xla, CUstream stream) {
  Device& device = call.site.runtime->GetDevice(ordinal);
  Device::Scope scope(device);
  device.side_stream().Start(stream, call.Addresses(),
                             [&](CUstream side) { Execute(call, id, ordinal, xla, side); });
}

template <ffi::ExecutionStage kStage>
auto BindCollective() {
  return BindCall<kStage>()
      .template Ctx<ffi::RunId>()
      .template Ctx<ffi::DeviceOrdinal>()
      .template Ctx<ffi::Extension<Communicators>>();
}

template <ffi::ExecutionStage kStage>
auto BindWithStream() {
  return BindCollective<kStage>().template Ctx<ffi::PlatformStream<CUstream>>();
}

constexpr auto kPrepare = Handle<Prepare, ffi::RunId, int32_t, Communicators>;
constexpr auto kInitialize = Handle<Initialize, ffi::RunId, int32_t, Communicators, CUstream>;
constexpr auto kExecute = Handle<Execute, ffi::RunId, int32_t, Communicators, CUstream>;
constexpr auto kPrepareStart = Handle<PrepareStart, ffi::RunId, int32_t, Communicators>;
constexpr auto kStart = Handle<Start, ffi::RunId, int32_t, Communicators, CUstream>;

}  // namespace

// XLA takes a target's traits from its Execute handler.
XLA_FFI_DEFINE_HANDLER_SYMBOL(JaxExtCollectivePrepare, kPrepare,
                              BindCollective<ffi::ExecutionStage::kPrepare>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(JaxExtCollectiveInitialize, kInitialize,
                              BindWithStream<ffi::ExecutionStage::kInitialize>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(JaxExtCollectiveExecute, kExecute,
                              BindWithStream<ffi::ExecutionStage::kExecute>(),
                              {ffi::Traits::kCmdBufferCompatible});
XLA_FFI_DEFINE_HANDLER_SYMBOL(JaxExtCollectiveExecuteUncaptured, kExecute,
                              BindWithStream<ffi::ExecutionStage::kExecute>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(JaxExtCollectivePrepareStart, kPrepareStart,
                              BindCollective<ffi::ExecutionStage::kPrepare>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(JaxExtCollectiveStart, kStart,
                              BindWithStream<ffi::ExecutionStage::kExecute>());

}  // namespace jax_ext
