#pragma once

#include <sstream>
#include <stdexcept>

namespace jax_ext {

// Throws a message for the user. The handlers turn it into an XLA error.
template <typename... Parts>
[[noreturn]] void Fail(const Parts&... parts) {
  std::ostringstream message;
  (message << ... << parts);
  throw std::runtime_error(message.str());
}

}  // namespace jax_ext
