#pragma once

#include <cstddef>

namespace jax_ext {

// What a call's launch referred to when it was last captured in a graph. XLA replays the graph
// without asking, and cannot be told that those things are gone.
struct Capture {
  static constexpr auto kStale =
      "a rank's compiled program refers to a workspace or communicator that has since been "
      "replaced; call jax.clear_caches() in all processes, and compile again";
  static constexpr auto kStaleBehindPeer =
      "this rank's compiled program refers to a workspace or communicator that has since been "
      "replaced, and another rank has begun the call without it; restart all processes";

  void Set(const void* now, size_t hash = 0) { route = now, metadata_hash = hash; }
  bool IsStale(const void* now, size_t hash = 0) const {
    return route && (route != now || metadata_hash != hash);
  }

  const void* route = nullptr;
  size_t metadata_hash = 0;
  bool has_run = false;  // The call's program, on this device.
};

}  // namespace jax_ext
