#include "ffi/runtime/team/reach.h"

#include <cstdlib>

namespace jax_ext {
namespace {

constexpr auto kHowToGetDeviceApi =
    "with peer access and without NCCL_WIN_ENABLE=0 or NCCL_CUMEM_ENABLE=0";

// Those that jax_ext/gin.cuh compiles, as ncclGinType_t numbers them: the proxy, GDAKI and GPI.
constexpr int kFirstBackEnd = 2, kLastBackEnd = 4;

}  // namespace

std::optional<std::string> WhyNoDeviceApi(const ncclCommProperties& has) {
  if (auto reason = nccl::WhyOlderThan(nccl::kDeviceApiVersion)) return reason;
  if (has.deviceApiSupport && has.nLsaTeams == 1 && has.nRanks <= kMaxRanks) return std::nullopt;
  return Concat("NCCL's device API cannot reach all ", has.nRanks, " ranks. It needs up to ",
                kMaxRanks, " GPUs on one host, ", kHowToGetDeviceApi);
}

std::optional<std::string> WhyNoGin(const ncclCommProperties& has, bool rail_only) {
  const int back_end = has.railedGinType;
  // NCCL still offers it then, and fails when it connects.
  const char* enabled = std::getenv("NCCL_GIN_ENABLE");
  if (!back_end || (enabled && std::string_view(enabled) == "0")) {
    return "NCCL has no GIN here. It needs a network card with GPUDirect RDMA on every host, by "
           "DMA-BUF or nvidia-peermem, and neither NCCL_GIN_ENABLE=0 nor NCCL_IB_DISABLE=1; "
           "NCCL_DEBUG=INFO shows which is missing";
  }
  if (back_end < kFirstBackEnd || back_end > kLastBackEnd) {
    return Concat("NCCL chose GIN's back end ", back_end, ", which NVRTC cannot compile; set ",
                  "NCCL_GIN_TYPE=", kFirstBackEnd, " for the proxy");
  }
  if (has.ginType || rail_only || has.nLsaTeams == has.nRanks) return std::nullopt;
  return "GIN connects only the ranks of a rail here; declare Gin(rail_only=True) and keep to the "
         "rail, or set NCCL_CROSS_NIC=1 if the network joins all rails";
}

std::optional<std::string> WhyNotStaged(const ncclCommProperties& has, const KernelCall& call) {
  if (has.nRanks == 1) return std::nullopt;
  if (auto reason = nccl::WhyOlderThan(nccl::kDeviceApiVersion)) return reason;
  const GinNeeds& gin = call.collective->gin;
  const bool spans_hosts = has.nLsaTeams > 1;
  if (spans_hosts && !gin.is_declared()) {
    return Concat("NCCL's device API cannot reach all ", has.nRanks, " ranks by pointer. Across ",
                  "hosts, a kernel needs Team(..., gin=jax_ext.Gin(...)) and puts");
  }
  if (spans_hosts || gin.counters || gin.barriers) {
    if (auto reason = WhyNoGin(has, gin.rail_only)) return reason;
  }
  if (has.deviceApiSupport) return std::nullopt;
  return Concat("NCCL's device API is off. It needs each host's GPUs ", kHowToGetDeviceApi);
}

}  // namespace jax_ext
