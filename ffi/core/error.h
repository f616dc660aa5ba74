#pragma once

#include <sstream>
#include <stdexcept>

namespace jax_ext {

template <typename... Parts>
std::string Concat(const Parts&... parts) {
  std::ostringstream text;
  (text << ... << parts);
  return text.str();
}

// Throws a message for the user. The handlers turn it into an XLA error.
template <typename Error = std::runtime_error, typename... Parts>
[[noreturn]] void Fail(const Parts&... parts) {
  throw Error(Concat(parts...));
}

}  // namespace jax_ext
