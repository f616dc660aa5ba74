#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "ffi/bindings/bindings.h"
#include "ffi/include/jax_ext/abi/gin_layout.h"
#include "ffi/include/jax_ext/abi/workspace_layout.h"
#include "ffi/runtime/base/timeout.h"
#include "ffi/runtime/cuda/fault_reporter.h"
#include "ffi/runtime/cuda/kernel_call.h"
#include "ffi/runtime/nccl/api.h"

namespace jax_ext {

nb::dict Bundle(std::initializer_list<std::pair<const char*, XLA_FFI_Handler*>> stages) {
  nb::dict bundle;
  for (auto [stage, handler] : stages) {
    bundle[stage] = nb::capsule(reinterpret_cast<void*>(handler));
  }
  return bundle;
}

nb::dict Bundle(StateType type) {
  nb::dict bundle;
  bundle["type_id"] = nb::capsule(type.id);
  bundle["type_info"] = nb::capsule(type.info);
  return bundle;
}

static nb::dict CollectiveBundle(XLA_FFI_Handler* execute,
                                 XLA_FFI_Handler* prepare = JaxExtCollectivePrepare) {
  return Bundle({{"instantiate", JaxExtInstantiate},
                 {"prepare", prepare},
                 {"initialize", JaxExtCollectiveInitialize},
                 {"execute", execute}});
}

}  // namespace jax_ext

NB_MODULE(_native, module) {
  using namespace jax_ext;
  // Arrays, and so their owners, may outlive the interpreter.
  nb::set_leak_warnings(false);
  module.attr("FORMAT_VERSION") = kFormatVersion;
  module.attr("MAX_RANKS") = kMaxRanks;
  module.attr("MAX_TEAM_BLOCKS") = detail::kMaxTeamBlocks;
  module.attr("TEAM_HEADER_BYTES") = sizeof(TeamHeader);
  module.attr("MAILBOX_BLOCKS") = detail::kMailboxBlocks;
  module.attr("INBOX_PACKETS") = detail::kInboxPackets;
  module.attr("PROGRESS_SLOTS") = detail::kProgressSlots;
  module.attr("OLDEST_NCCL") = jax_ext::nccl::kDeviceApiVersion;
  module.attr("STATE") = Bundle(GpuStateType());
  module.attr("LAUNCH") = Bundle({{"instantiate", JaxExtInstantiate},
                                  {"prepare", JaxExtLaunchPrepare},
                                  {"execute", JaxExtLaunchExecute}});
  module.attr("COLLECTIVE") = CollectiveBundle(JaxExtCollectiveExecute);
  module.attr("UNCAPTURED_COLLECTIVE") = CollectiveBundle(JaxExtCollectiveExecuteUncaptured);
  module.attr("START_LAUNCH") = Bundle({{"instantiate", JaxExtInstantiate},
                                        {"prepare", JaxExtLaunchPrepareStart},
                                        {"execute", JaxExtLaunchStart}});
  module.attr("START_COLLECTIVE") =
      CollectiveBundle(JaxExtCollectiveStart, JaxExtCollectivePrepareStart);
  module.attr("DONE") = Bundle({{"initialize", JaxExtDoneInitialize}, {"execute", JaxExtDone}});
  module.attr("END_OF_RUN") = Bundle(EndOfRunType());
  module.attr("REGISTER_SEGMENT") =
      Bundle({{"prepare", JaxExtRegisterPrepare}, {"execute", JaxExtRegisterExecute}});
  module.attr("EMPTY") = Bundle({{"execute", JaxExtEmptyExecute}});
  module.attr("CHECK_ON_CPU") = Bundle({{"execute", JaxExtCheckOnCpu}});
  module.attr("CHECK_ON_GPU") = Bundle({{"execute", JaxExtCheckOnGpu}});
  module.attr("BAD_GROUP_SIZES") = int(detail::FaultMessage::kBadGroupSizes);
  module.attr("SLICE_OUT_OF_BOUNDS") = int(detail::FaultMessage::kSliceOutOfBounds);
  module.attr("OTHER_RECEIVE_SIZES") = int(detail::FaultMessage::kOtherReceiveSizes);
  module.attr("SLICES_OVERLAP") = int(detail::FaultMessage::kSlicesOverlap);
  module.def("link_layout", [](int ranks) {
    const detail::LinkLayout layout(ranks);
    return std::vector<size_t>{size_t(layout.lanes), layout.piece_bytes};
  });
  module.def("describe_fault", DescribeFault);
  module.def("has_multicast", [](int ordinal) { return Device(ordinal).HasMulticast(); });
  module.def("faults", Faults);
  module.def("loaded_nccl_version", jax_ext::nccl::LoadedVersion);
  module.def("timeout_seconds", [] { return Timeout().count(); });
  DefineLifetime(module);
  DefineMemory(module);
  DefineViews(module);
  DefineNcclSupport(module);
  DefineProbes(module);
}
