// Asks the driver, and NCCL through a communicator made for the purpose, about this host's GPUs.
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include "ffi/bindings/bindings.h"
#include "ffi/runtime/team/reach.h"

namespace jax_ext {
namespace {

using Reason = std::optional<std::string>;

// Why a team of these GPUs could not take the device route, whether it has multimem, why it has no
// GIN, GIN's back end, whether that reaches beyond a rail, and the number of LSA teams.
std::tuple<Reason, bool, Reason, int, bool, int> AskNccl(const std::vector<int>& ordinals) {
  if (ordinals.empty()) Fail<std::invalid_argument>("ordinals is empty; name one GPU or more");
  if (auto reason = nccl::WhyOlderThan(nccl::kDeviceApiVersion))
    return {reason, false, reason, 0, false, 0};

  const nccl::Api& api = nccl::api();
  std::vector<ncclComm_t> comms(ordinals.size());
  nccl::Check(nullptr, api.create_local_comms, comms.data(), int(comms.size()), ordinals.data());
  ncclCommProperties has = nccl::BlankProperties();
  const ncclResult_t queried = api.properties(comms[0], &has);
  for (ncclComm_t comm : comms) api.destroy_comm(comm);
  nccl::Finish(nullptr, api.properties.name(), queried);
  return {WhyNoDeviceApi(has), has.multimemSupport, WhyNoGin(has, true),
          has.railedGinType,   has.ginType,         has.nLsaTeams};
}

// Its UUID, and whether its compute mode admits only one process.
std::pair<nb::bytes, bool> DescribeGpu(int ordinal) {
  const cuda::Driver& driver = cuda::driver();
  int device, mode;
  CUuuid uuid;
  cuda::Check(driver.device_get, &device, ordinal);
  cuda::Check(driver.device_uuid, &uuid, device);
  cuda::Check(driver.device_attribute, &mode, CU_DEVICE_ATTRIBUTE_COMPUTE_MODE, device);
  return {nb::bytes(uuid.bytes, sizeof uuid.bytes), mode == CU_COMPUTEMODE_EXCLUSIVE_PROCESS};
}

}  // namespace

void DefineNcclSupport(nb::module_& module) {
  module.def("ask_nccl", AskNccl, WithoutGil());
  module.def("describe_gpu", DescribeGpu);
}

}  // namespace jax_ext
