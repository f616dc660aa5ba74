#include "ffi/runtime/nccl/api.h"

#include <algorithm>
#include <thread>

namespace jax_ext::nccl {
namespace {

std::string Dotted(int version) {
  return Concat(version / 10000, ".", version / 100 % 100, ".", version % 100);
}

}  // namespace

const Api& api() {
  static const Api loaded = [] {
    void* library = FindLoadedNccl();
    if (!library) Fail("JAX has not loaded NCCL; install jax_ext's cuda13 extra");
    return Api{library};
  }();
  return loaded;
}

int LoadedVersion() {
  int version = 0;
  if (FindLoadedNccl()) api().version(&version);
  return version;
}

std::optional<std::string> WhyOlderThan(int needed) {
  int loaded;
  api().version(&loaded);
  if (loaded >= needed) return std::nullopt;
  return Concat("NCCL ", Dotted(loaded), " is loaded, and ", Dotted(needed),
                " is needed; upgrade nvidia-nccl-cu13, and check LD_LIBRARY_PATH");
}

// NCCL trusts a struct's size and version, so both are those of 2.32 whatever the headers are.
ncclCommProperties BlankProperties() {
  ncclCommProperties properties{};
  properties.size = std::min<size_t>(sizeof properties, 152);
  properties.magic = NCCL_API_MAGIC, properties.version = kDeviceApiVersion;
  return properties;
}

ncclDevCommRequirements DefaultRequirements(int version) {
  ncclDevCommRequirements requirements = NCCL_DEV_COMM_REQUIREMENTS_INITIALIZER;
  // NCCL copies this many bytes into its own struct, which grew within 2.32.
  const size_t known = LoadedVersion() < NCCL_VERSION(2, 32, 6) ? 120 : 136;
  requirements.size = std::min(sizeof requirements, known);
  requirements.version = version;
  return requirements;
}

void Finish(ncclComm_t comm, const char* call, ncclResult_t result) {
  // Making a window or a device communicator returns success even while its thread still works.
  for (bool asks = comm && (!result || result == ncclInProgress); asks;) {
    if (ncclResult_t failure = api().async_error(comm, &result)) result = failure;
    if ((asks = result == ncclInProgress)) std::this_thread::yield();
  }
  if (result) Fail(call, " failed: ", api().error_string(result), ". ", api().last_error(comm));
}

}  // namespace jax_ext::nccl
