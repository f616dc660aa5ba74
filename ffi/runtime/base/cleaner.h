// Frees things on a thread of its own. The driver can wait for the whole GPU before it frees, and
// the GPU for a peer, which no destructor may do.
#pragma once

#include <functional>

#include "ffi/runtime/base/timeout.h"

namespace jax_ext::cleaner {

// Jobs run in order, and a job that another one posts runs at once. They must not throw.
void Post(std::function<void()> job);

// Whether all jobs ended within `limit`.
bool Wait(Seconds limit);

// Drops waiting and later jobs, which would race with the libraries' own exit handlers.
void Stop();

}  // namespace jax_ext::cleaner
