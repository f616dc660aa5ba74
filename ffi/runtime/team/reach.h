// What keeps a communicator's ranks from running a kernel together, and how to mend it.
#pragma once

#include <optional>
#include <string>

#include "ffi/runtime/cuda/kernel_call.h"
#include "ffi/runtime/nccl/api.h"

namespace jax_ext {

// From the device route.
std::optional<std::string> WhyNoDeviceApi(const ncclCommProperties& has);

// From GIN, to all ranks or only to those of a rank's rail.
std::optional<std::string> WhyNoGin(const ncclCommProperties& has, bool rail_only);

// From the staged route.
std::optional<std::string> WhyNotStaged(const ncclCommProperties& has, const KernelCall& call);

}  // namespace jax_ext
