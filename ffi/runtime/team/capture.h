#pragma once

#include <cstddef>

#include "ffi/core/error.h"

namespace jax_ext {

// What a call's launch referred to when it was last captured in a graph. XLA replays the graph
// without asking, and cannot be told that those things are gone.
struct Capture {
  static constexpr auto kStale =
      "a rank's compiled program refers to a workspace or communicator that has since been "
      "replaced; call jax.clear_caches() in all processes, and compile again";

  bool IsStale(const Capture& now) const { return route && *this != now; }
  bool operator==(const Capture&) const = default;

  const void* route = nullptr;
  size_t metadata_hash = 0;
};

// A team's calls share its memory, so they must keep to the stream that their run began on.
inline void CheckSameStream(const void* stream, const void* of_run) {
  if (stream == of_run) return;
  Fail("it is on a stream of its own, where it could overlap the group's other collectives; ",
       "take it out of compute_on");
}

}  // namespace jax_ext
