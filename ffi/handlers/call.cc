#include "ffi/handlers/call.h"

namespace jax_ext {

ffi::Error KernelError(ffi::Dictionary attributes, const std::exception& error) {
  auto name = attributes.get<std::string_view>("name");
  return ffi::Error::Internal(
      Concat("jax_ext kernel '", name.has_value() ? *name : "", "': ", error.what()));
}

std::vector<void*> Addresses(ffi::RemainingArgs operands, ffi::RemainingRets results) {
  std::vector<void*> buffers;
  buffers.reserve(operands.size() + results.size());
  for (size_t i = 0; i < operands.size(); ++i) {
    auto operand = operands.get<ffi::AnyBuffer>(i);
    if (operand.has_error()) Fail("operand ", i, ": ", operand.error().message());
    buffers.push_back(operand->untyped_data());
  }
  for (size_t i = 0; i < results.size(); ++i) {
    auto result = results.get<ffi::AnyBuffer>(i);
    if (result.has_error()) Fail("result ", i, ": ", result.error().message());
    buffers.push_back((*result)->untyped_data());
  }
  return buffers;
}

std::vector<void*> Call::Addresses() const {
  auto buffers = jax_ext::Addresses(operands, results);
  site.kernel.CheckCount(buffers);
  return buffers;
}

}  // namespace jax_ext
