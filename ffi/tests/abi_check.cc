// Holds our declarations of the driver and NCCL to NVIDIA's headers. tests/test_project.py builds
// it, because it knows where those are.
#include <cuda.h>
#include <nccl.h>
#include <nccl_device/host.h>

#include <cstring>
#include <type_traits>

#include "ffi/core/packer.h"
#include "ffi/runtime/cuda/driver.h"
#include "ffi/runtime/nccl/api.h"
#include "ffi/testing/check.h"

namespace driver = jax_ext::cuda;
namespace ours = jax_ext::nccl;

#define SAME_FIELD(Ours, our_field, Theirs, their_field) \
  static_assert(offsetof(Ours, our_field) == offsetof(Theirs, their_field))

static_assert(driver::kDeviceMultiprocessors == CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
static_assert(driver::kDeviceComputeMode == CU_DEVICE_ATTRIBUTE_COMPUTE_MODE);
static_assert(driver::kExclusiveProcess == CU_COMPUTEMODE_EXCLUSIVE_PROCESS);
static_assert(driver::kDevicePciBus == CU_DEVICE_ATTRIBUTE_PCI_BUS_ID);
static_assert(driver::kDevicePciDevice == CU_DEVICE_ATTRIBUTE_PCI_DEVICE_ID);
static_assert(driver::kDevicePciDomain == CU_DEVICE_ATTRIBUTE_PCI_DOMAIN_ID);
static_assert(driver::kPeerNativeAtomics == CU_DEVICE_P2P_ATTRIBUTE_NATIVE_ATOMIC_SUPPORTED);
static_assert(driver::kDeviceCapabilityMajor == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR);
static_assert(driver::kDeviceCapabilityMinor == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
static_assert(driver::kDeviceMaxSharedBytes ==
              CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN);
static_assert(driver::kFunctionMaxThreads == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK);
static_assert(driver::kFunctionStaticSharedBytes == CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES);
static_assert(driver::kFunctionMaxDynamicSharedBytes ==
              CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES);
static_assert(driver::kLaunchClusterDimension == CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION);
static_assert(driver::kPointerBufferId == CU_POINTER_ATTRIBUTE_BUFFER_ID);
static_assert(driver::kPointerMemoryType == CU_POINTER_ATTRIBUTE_MEMORY_TYPE);
static_assert(driver::kPointerOnDevice == CU_POINTER_ATTRIBUTE_DEVICE_POINTER);
static_assert(driver::kPointerOnHost == CU_POINTER_ATTRIBUTE_HOST_POINTER);
static_assert(driver::kHostMemory == CU_MEMORYTYPE_HOST);
static_assert(driver::kStreamNonBlocking == CU_STREAM_NON_BLOCKING);
static_assert(driver::kLaunchProgrammaticSerialization ==
              CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION);
static_assert(jax_ext::kTensorMapBytes == sizeof(CUtensorMap));

// We pass a descriptor as void*, and enums as int.
template <typename T>
using Plain = std::conditional_t<std::is_enum_v<T>, int,
                                 std::conditional_t<std::is_same_v<T, CUtensorMap*>, void*, T>>;
template <typename... Args>
driver::Driver::Call<Plain<Args>...> Declaration(CUresult (*)(Args...));
#define SAME_CALL(our_call, their_call) \
  static_assert(                        \
      std::is_same_v<decltype(driver::Driver::our_call), decltype(Declaration(their_call))>)

SAME_CALL(encode_tiled, cuTensorMapEncodeTiled);
SAME_CALL(encode_im2col, cuTensorMapEncodeIm2col);

static_assert(sizeof(driver::LaunchAttribute) == sizeof(CUlaunchAttribute));
SAME_FIELD(driver::LaunchAttribute, value, CUlaunchAttribute, value);
static_assert(sizeof(driver::LaunchConfig) == sizeof(CUlaunchConfig));
SAME_FIELD(driver::LaunchConfig, block, CUlaunchConfig, blockDimX);
SAME_FIELD(driver::LaunchConfig, shared_bytes, CUlaunchConfig, sharedMemBytes);
SAME_FIELD(driver::LaunchConfig, stream, CUlaunchConfig, hStream);
SAME_FIELD(driver::LaunchConfig, attributes, CUlaunchConfig, attrs);
SAME_FIELD(driver::LaunchConfig, attribute_count, CUlaunchConfig, numAttrs);

// Later versions of NCCL add fields at the end.
static_assert(ours::kInProgress == ncclInProgress && ours::kMagic == NCCL_API_MAGIC);
static_assert(sizeof(ours::Properties) <= sizeof(ncclCommProperties));
static_assert(sizeof(ours::Properties) > offsetof(ncclCommProperties, cftCountedSupport));
SAME_FIELD(ours::Properties, rank, ncclCommProperties, rank);
SAME_FIELD(ours::Properties, ranks, ncclCommProperties, nRanks);
SAME_FIELD(ours::Properties, device_api, ncclCommProperties, deviceApiSupport);
SAME_FIELD(ours::Properties, multimem, ncclCommProperties, multimemSupport);
SAME_FIELD(ours::Properties, lsa_teams, ncclCommProperties, nLsaTeams);
SAME_FIELD(ours::Properties, hash, ncclCommProperties, commHash);
static_assert(sizeof(ours::Requirements) <= sizeof(ncclDevCommRequirements));
SAME_FIELD(ours::Requirements, lsa_multimem, ncclDevCommRequirements, lsaMultimem);
SAME_FIELD(ours::Requirements, lsa_barriers, ncclDevCommRequirements, lsaBarrierCount);
SAME_FIELD(ours::Requirements, gin_rank_count, ncclDevCommRequirements, ginCustomArrayCount);

int main() {
  CHECK(driver::ThreadStream() == static_cast<void*>(CU_STREAM_PER_THREAD));
  // Static, so that their padding is zero.
  static ours::Requirements our_defaults;
  static ncclDevCommRequirements their_defaults = NCCL_DEV_COMM_REQUIREMENTS_INITIALIZER;
  their_defaults.size = our_defaults.size;
  their_defaults.version = our_defaults.version;
  CHECK(std::memcmp(&our_defaults, &their_defaults, sizeof our_defaults) == 0);
}
