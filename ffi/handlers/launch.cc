#include "ffi/handlers/call.h"
#include "ffi/handlers/handlers.h"

namespace jax_ext {
namespace {

// Loading is done before anything runs: a load while a peer's kernel spins can deadlock.
void PrepareLaunch(const Call& call, int32_t ordinal) {
  const KernelCall& kernel = call.site.kernel;
  Device& device = call.site.runtime->GetDevice(ordinal);
  const LoadedKernel& loaded = kernel.Load(device);
  if (kernel.shape.cooperative) device.CheckAllBlocksResident(loaded, kernel.shape);
}

void ExecuteLaunch(const Call& call, int32_t ordinal, CUstream stream) {
  Device& device = call.site.runtime->GetDevice(ordinal);
  Device::Scope scope(device);
  call.site.kernel.Launch(device, call.Addresses(), stream, nullptr);
}

void PrepareLaunchStart(const Call& call, int32_t ordinal) {
  call.site.runtime->GetDevice(ordinal).side_stream();
  PrepareLaunch(call, ordinal);
}

void StartLaunch(const Call& call, int32_t ordinal, CUstream stream) {
  Device& device = call.site.runtime->GetDevice(ordinal);
  Device::Scope scope(device);
  device.side_stream().Start(stream, call.Addresses(),
                             [&](CUstream side) { ExecuteLaunch(call, ordinal, side); });
}

// The start's call keeps the runtime alive.
ffi::Error Done(ffi::RemainingArgs operands, ffi::RemainingRets results, ffi::Dictionary attributes,
                int32_t ordinal, CUstream stream) try {
  const Runtime::Token runtime = Runtime::Acquire();
  Device& device = runtime->GetDevice(ordinal);
  Device::Scope scope(device);
  device.side_stream().Await(stream, Addresses(operands, results));
  return ffi::Error::Success();
} catch (const std::exception& error) {
  return KernelError(attributes, error);
}

// XLA drops this as a run ends, and then frees the run's buffers in the order of `stream`. If the
// run failed between a start and its done, the side stream may still be using them.
struct EndOfRun {
  ~EndOfRun() {
    try {
      Device::Scope scope(device);
      device.side_stream().AwaitRest(stream, earlier_starts);
    } catch (const std::exception&) {  // The context has faulted, so nothing runs any more.
    }
  }

  const Runtime::Token runtime;
  Device& device;
  const CUstream stream;
  const uint64_t earlier_starts;
  static inline ffi::TypeId id{};
};
ffi::TypeInfo end_of_run_info = ffi::MakeTypeInfo<EndOfRun>();

ffi::ErrorOr<std::unique_ptr<EndOfRun>> InitializeDone(ffi::RemainingArgs, ffi::RemainingRets,
                                                       ffi::Dictionary attributes, int32_t ordinal,
                                                       CUstream stream) try {
  const Runtime::Token runtime = Runtime::Acquire();
  Device& device = runtime->GetDevice(ordinal);
  return std::unique_ptr<EndOfRun>(
      new EndOfRun{runtime, device, stream, device.side_stream().starts()});
} catch (const std::exception& error) {
  return ffi::Unexpected(KernelError(attributes, error));
}

constexpr auto kPrepareLaunchStart = Handle<PrepareLaunchStart, int32_t>;
constexpr auto kStartLaunch = Handle<StartLaunch, int32_t, CUstream>;
constexpr auto kPrepareLaunch = Handle<PrepareLaunch, int32_t>;
constexpr auto kExecuteLaunch = Handle<ExecuteLaunch, int32_t, CUstream>;

}  // namespace

StateType GpuStateType() { return {&GpuState::id, &GpuState::info}; }
StateType EndOfRunType() { return {&EndOfRun::id, &end_of_run_info}; }

XLA_FFI_DEFINE_HANDLER_SYMBOL(JaxExtInstantiate, Instantiate<GpuState>, BindArguments());

XLA_FFI_DEFINE_HANDLER_SYMBOL(JaxExtLaunchPrepare, kPrepareLaunch,
                              BindCall<ffi::ExecutionStage::kPrepare>().Ctx<ffi::DeviceOrdinal>(),
                              {ffi::Traits::kCmdBufferCompatible});

// Tensor maps are passed by value, so a captured launch depends only on its buffers' addresses,
// and XLA captures again when those change.
XLA_FFI_DEFINE_HANDLER_SYMBOL(JaxExtLaunchExecute, kExecuteLaunch,
                              BindCall<ffi::ExecutionStage::kExecute>()
                                  .Ctx<ffi::DeviceOrdinal>()
                                  .Ctx<ffi::PlatformStream<CUstream>>(),
                              {ffi::Traits::kCmdBufferCompatible});

// A graph cannot end with work on another stream, so these stay out of command buffers.
XLA_FFI_DEFINE_HANDLER_SYMBOL(JaxExtLaunchPrepareStart, kPrepareLaunchStart,
                              BindCall<ffi::ExecutionStage::kPrepare>().Ctx<ffi::DeviceOrdinal>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(JaxExtLaunchStart, kStartLaunch,
                              BindCall<ffi::ExecutionStage::kExecute>()
                                  .Ctx<ffi::DeviceOrdinal>()
                                  .Ctx<ffi::PlatformStream<CUstream>>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(JaxExtDoneInitialize, InitializeDone,
                              BindArguments<ffi::ExecutionStage::kInitialize>()
                                  .Ctx<ffi::DeviceOrdinal>()
                                  .Ctx<ffi::PlatformStream<CUstream>>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(JaxExtDone, Done,
                              BindArguments<ffi::ExecutionStage::kExecute>()
                                  .Ctx<ffi::DeviceOrdinal>()
                                  .Ctx<ffi::PlatformStream<CUstream>>());

XLA_FFI_DEFINE_HANDLER_SYMBOL(
    JaxExtEmptyExecute,
    [](ffi::RemainingArgs, ffi::RemainingRets) { return ffi::Error::Success(); },
    ffi::Ffi::Bind().RemainingArgs().RemainingRets());

}  // namespace jax_ext
