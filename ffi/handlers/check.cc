// Turns a fault that plain JAX code has found into an error. Its operand is a FaultMessage's cause,
// or 0, and is also its result.
#include <cstdio>

#include "ffi/handlers/call.h"
#include "ffi/handlers/handlers.h"
#include "ffi/runtime/cuda/fault_reporter.h"

namespace jax_ext {
namespace {

using Cause = ffi::BufferR0<ffi::S32>;

ffi::Error Verdict(int32_t cause, std::string_view name) {
  if (!cause) return ffi::Error::Success();
  const std::string message = Concat(name, ": ", DescribeFault(cause));
  // The other devices may be waiting in a collective, and then Python never gets the error.
  std::fprintf(stderr, "%s\n", message.c_str());
  return ffi::Error::InvalidArgument(message);
}

ffi::Error OnCpu(Cause cause, ffi::Result<Cause>, std::string_view name) {
  return Verdict(*cause.typed_data(), name);
}

// It needs no kernel, and so no compiler or recent driver, but the host waits for the stream.
ffi::Error OnGpu(Cause cause, ffi::Result<Cause>, std::string_view name, int32_t ordinal,
                 CUstream stream) try {
  Device device(ordinal);
  Device::Scope scope(device);
  int32_t value;
  cuda::Synchronize(stream);
  CopyOrZero(&device, &value, cause.untyped_data(), sizeof value);
  return Verdict(value, name);
} catch (const std::exception& error) {
  return ffi::Error::Internal(Concat(name, ": ", error.what()));
}

auto Bind() { return ffi::Ffi::Bind().Arg<Cause>().Ret<Cause>().Attr<std::string_view>("name"); }

}  // namespace

XLA_FFI_DEFINE_HANDLER_SYMBOL(JaxExtCheckOnCpu, OnCpu, Bind());
XLA_FFI_DEFINE_HANDLER_SYMBOL(
    JaxExtCheckOnGpu, OnGpu, Bind().Ctx<ffi::DeviceOrdinal>().Ctx<ffi::PlatformStream<CUstream>>());

}  // namespace jax_ext
