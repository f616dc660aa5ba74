#include "ffi/handlers/call.h"

namespace jax_ext {

Call::Call(ffi::RemainingArgs operands, ffi::RemainingRets results, ffi::Dictionary attributes)
    : operands_(operands), results_(results), attributes_(attributes) {
  if (auto format = Attribute<int64_t>("format"); format != kFormatVersion) {
    Fail("the program is stored in format ", format, ", but this jax_ext reads format ",
         kFormatVersion, "; upgrade jax_ext");
  }
}

std::span<const int64_t> Call::Words(std::string_view name) const {
  auto words = Attribute<ffi::Span<const int64_t>>(name);
  return {words.begin(), words.size()};
}

LaunchShape Call::Shape() const {
  auto triple = [&](std::string_view name) -> std::array<unsigned, 3> {
    auto words = Words(name);
    if (words.size() != 3) Fail("attribute '", name, "' must have three entries");
    return {unsigned(words[0]), unsigned(words[1]), unsigned(words[2])};
  };
  return {triple("grid"), triple("block"), triple("cluster"),
          unsigned(Attribute<int64_t>("shared_memory"))};
}

const LoadedKernel& Call::Load(Device& device) const {
  const LoadedKernel& kernel =
      device.Load({Attribute<std::string_view>("digest"), Attribute<std::string_view>("cubin"),
                   Attribute<std::string_view>("symbol"), Attribute<int64_t>("capability")});
  kernel.CheckFits(Shape());
  return kernel;
}

PackedParameters Call::Pack(TensorMapEncoder encode, Peers* peers) const {
  std::vector<void*> buffers;
  buffers.reserve(operands_.size() + results_.size());
  for (size_t i = 0; i < operands_.size(); ++i) {
    auto operand = operands_.get<ffi::AnyBuffer>(i);
    if (operand.has_error()) Fail("operand ", i, ": ", operand.error().message());
    buffers.push_back(operand->untyped_data());
  }
  for (size_t i = 0; i < results_.size(); ++i) {
    auto result = results_.get<ffi::AnyBuffer>(i);
    if (result.has_error()) Fail("result ", i, ": ", result.error().message());
    buffers.push_back((*result)->untyped_data());
  }
  return {DecodeParameters(Words("parameters"), buffers.size()), buffers, encode, peers};
}

void Call::Launch(Device& device, cuda::Stream stream, Peers* peers) const {
  const LoadedKernel& kernel = Load(device);
  PackedParameters parameters = Pack(EncodeWithDriver, peers);
  kernel.Launch(Shape(), parameters, stream);
}

}  // namespace jax_ext
