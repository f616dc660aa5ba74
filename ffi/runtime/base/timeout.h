#pragma once

#include <chrono>
#include <cstdlib>

#include "ffi/core/error.h"

namespace jax_ext {

using Seconds = std::chrono::duration<double>;

// How long any wait may last. The default is long because a healthy rank can be minutes late.
inline Seconds Timeout() {
  const char* text = std::getenv("JAX_EXT_TIMEOUT_S");
  if (!text) return Seconds(600);
  char* end;
  double seconds = std::strtod(text, &end);
  if (*end || !(seconds > 0 && seconds <= 1e9)) {
    Fail<std::invalid_argument>("JAX_EXT_TIMEOUT_S is '", text,
                                "'; set it to seconds above 0, up to 1e9");
  }
  return Seconds(seconds);
}

}  // namespace jax_ext
