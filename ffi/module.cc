#include <nanobind/nanobind.h>

#include "ffi/core/parameters.h"
#include "ffi/handlers/handlers.h"
#include "ffi/kernels/team_layout.h"
#include "ffi/runtime/nccl.h"

namespace nb = nanobind;

namespace {

using Stages = std::initializer_list<std::pair<const char*, XLA_FFI_Handler*>>;

nb::dict Bundle(Stages stages) {
  nb::dict bundle;
  for (auto [stage, handler] : stages)
    bundle[stage] = nb::capsule(reinterpret_cast<void*>(handler));
  return bundle;
}

}  // namespace

NB_MODULE(_native, module) {
  module.attr("FORMAT_VERSION") = jax_ext::kFormatVersion;
  module.attr("MAX_RANKS") = jax_ext::kMaxRanks;
  module.attr("TEAM_BARRIERS") = jax_ext::kTeamBarriers;
  module.attr("SHARED_BYTES") = sizeof(jax_ext::SharedLayout);
  module.attr("OLDEST_NCCL") = jax_ext::nccl::kLayoutVersion;
  module.attr("LAUNCH") =
      Bundle({{"prepare", JaxExtLaunchPrepare}, {"execute", JaxExtLaunchExecute}});
  module.attr("COLLECTIVE") = Bundle({{"prepare", JaxExtCollectivePrepare},
                                      {"initialize", JaxExtCollectiveInitialize},
                                      {"execute", JaxExtCollectiveExecute}});
  module.attr("PACK") = Bundle({{"execute", JaxExtPackExecute}});
  module.def("loaded_nccl_version", jax_ext::nccl::LoadedVersion);
}
