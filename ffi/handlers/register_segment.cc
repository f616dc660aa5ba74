// Makes a window of the heap's segment that holds the operand, for all of the program's devices.
// The call has no state, so the program that JAX caches does not keep the runtime alive.
#include "ffi/handlers/call.h"
#include "ffi/handlers/communicators.h"
#include "ffi/handlers/handlers.h"

namespace jax_ext {
namespace {

ffi::Error WithGroup(ffi::Dictionary attributes, auto body) try {
  auto devices = XlaAttributes(attributes).Words("group");
  body(ReplicaGroups{devices, std::ssize(devices)});
  return ffi::Error::Success();
} catch (const std::exception& error) {
  return ffi::Error::Internal(Concat("jax_ext.symmetric: ", error.what()));
}

ffi::Error RequestGroup(ffi::AnyBuffer, ffi::RemainingRets, ffi::Dictionary attributes,
                        Communicators xla) {
  return WithGroup(attributes, [&](ReplicaGroups group) { xla.Request(group); });
}

ffi::Error Register(ffi::AnyBuffer operand, ffi::RemainingRets, ffi::Dictionary attributes,
                    Communicators xla, int32_t ordinal, CUstream stream) {
  return WithGroup(attributes, [&](ReplicaGroups group) {
    Runtime::Token runtime = Runtime::Acquire();
    Device& device = runtime->GetDevice(ordinal);
    Device::Scope scope(device);
    runtime->GetTeam(device, xla.Get(group)).RegisterSegment(operand.untyped_data(), stream);
  });
}

template <ffi::ExecutionStage kStage>
auto BindSegment() {
  return ffi::Ffi::Bind<kStage>()
      .template Arg<ffi::AnyBuffer>()
      .RemainingRets()
      .Attrs()
      .template Ctx<ffi::Extension<Communicators>>();
}

}  // namespace

XLA_FFI_DEFINE_HANDLER_SYMBOL(JaxExtRegisterPrepare, RequestGroup,
                              BindSegment<ffi::ExecutionStage::kPrepare>());
XLA_FFI_DEFINE_HANDLER_SYMBOL(JaxExtRegisterExecute, Register,
                              BindSegment<ffi::ExecutionStage::kExecute>()
                                  .Ctx<ffi::DeviceOrdinal>()
                                  .Ctx<ffi::PlatformStream<CUstream>>());

}  // namespace jax_ext
