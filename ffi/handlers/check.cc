// Turns a fault that plain JAX code has found into an error. Its operand is a FaultNote's cause, or
// 0, and is also its result.
#include "ffi/handlers/call.h"
#include "ffi/handlers/handlers.h"
#include "ffi/runtime/fault_reporter.h"

namespace jax_ext {
namespace {

using Cause = ffi::BufferR0<ffi::S32>;

ffi::Error Verdict(int32_t cause, std::string_view name) {
  if (!cause) return ffi::Error::Success();
  return ffi::Error::InvalidArgument(Message(name, ": ", DescribeFault(cause)));
}

ffi::Error OnCpu(Cause cause, ffi::Result<Cause>, std::string_view name) {
  return Verdict(*cause.typed_data(), name);
}

// It needs no kernel, and so no compiler or recent driver, but the host waits for the stream.
ffi::Error OnGpu(Cause cause, ffi::Result<Cause>, std::string_view name, int32_t ordinal,
                 cuda::Stream stream) try {
  Device device(ordinal);
  Device::Scope scope(device);
  int32_t value;
  // A copy to pageable memory would hold the driver's lock while it waited.
  cuda::Check(cuda::driver().synchronize_stream, stream);
  cuda::Check(cuda::driver().copy, &value, cause.untyped_data(), sizeof value, stream);
  cuda::Check(cuda::driver().synchronize_stream, stream);
  return Verdict(value, name);
} catch (const std::exception& error) {
  return ffi::Error::Internal(Message(name, ": ", error.what()));
}

auto Bind() { return ffi::Ffi::Bind().Arg<Cause>().Ret<Cause>().Attr<std::string_view>("name"); }

}  // namespace

XLA_FFI_DEFINE_HANDLER_SYMBOL(JaxExtCheckOnCpu, OnCpu, Bind());
XLA_FFI_DEFINE_HANDLER_SYMBOL(
    JaxExtCheckOnGpu, OnGpu,
    Bind().Ctx<ffi::DeviceOrdinal>().Ctx<ffi::PlatformStream<cuda::Stream>>());

}  // namespace jax_ext
