// Reads the operands and attributes that every jax_ext custom call has.
#pragma once

#include <exception>

#include "ffi/core/error.h"
#include "ffi/runtime/device.h"
#include "xla/ffi/api/ffi.h"

namespace jax_ext {

namespace ffi = xla::ffi;

class Call {
 public:
  Call(ffi::RemainingArgs operands, ffi::RemainingRets results, ffi::Dictionary attributes);

  template <typename T>
  T Attribute(std::string_view name) const {
    auto value = attributes_.get<T>(name);
    if (value.has_error()) Fail("attribute '", name, "': ", value.error().message());
    return *value;
  }
  std::span<const int64_t> Words(std::string_view name) const;

  // Also checks that the launch fits the kernel.
  const LoadedKernel& Load(Device& device) const;
  PackedParameters Pack(TensorMapEncoder encode, Peers* peers) const;
  void Launch(Device& device, cuda::Stream stream, Peers* peers) const;

 private:
  LaunchShape Shape() const;

  ffi::RemainingArgs operands_;
  ffi::RemainingRets results_;
  ffi::Dictionary attributes_;
};

// Makes an FFI handler of `Stage(const Call&, contexts...)`. Its exceptions become XLA errors
// that name the kernel.
template <auto Stage, typename... Contexts>
ffi::Error Handle(ffi::RemainingArgs operands, ffi::RemainingRets results,
                  ffi::Dictionary attributes, Contexts... contexts) {
  try {
    Stage(Call(operands, results, attributes), contexts...);
    return ffi::Error::Success();
  } catch (const std::exception& error) {
    auto name = attributes.get<std::string_view>("name");
    std::string kernel(name.has_value() ? *name : "");
    return ffi::Error::Internal("jax_ext kernel '" + kernel + "': " + error.what());
  }
}

template <ffi::ExecutionStage kStage>
auto BindCall() {
  return ffi::Ffi::Bind<kStage>().RemainingArgs().RemainingRets().Attrs();
}

}  // namespace jax_ext
