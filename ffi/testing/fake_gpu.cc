#include "ffi/testing/fake_gpu.h"

#include <gtest/gtest.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <future>
#include <map>
#include <memory>

#include "ffi/core/packer.h"
#include "ffi/runtime/base/timeout.h"
#include "ffi/testing/ranks.h"

using namespace jax_ext;
using fake_gpu::live_objects;

void* jax_ext::OpenDriver() { return dlopen(nullptr, RTLD_NOW); }
void* jax_ext::FindLoadedNccl() { return dlopen(nullptr, RTLD_NOW); }

namespace {

// Windows map nothing, but have addresses that no allocation has.
constexpr uintptr_t kGranule = 2 << 20, kRegionBytes = 1ull << 44, kMapped = 1ull << 60;

struct World {
  World(int ranks, fake_gpu::Machine machine) : ranks(ranks), machine(machine), sizes(ranks) {}

  int ranks;
  fake_gpu::Machine machine;
  Gatherer<size_t> sizes;
};

struct Range {
  size_t size;
  uint64_t id;
};

std::mutex mutex;
auto& ranges = *new std::map<uintptr_t, Range>;
std::atomic<uint64_t> ids;
thread_local int contexts_pushed;

void AddRange(uintptr_t base, size_t size) {
  std::lock_guard lock(mutex);
  EXPECT_TRUE(ranges.try_emplace(base, Range{size, ++ids}).second);
  ++live_objects;
}

void RemoveRange(uintptr_t base) {
  std::lock_guard lock(mutex);
  EXPECT_TRUE(ranges.erase(base));
  --live_objects;
}

std::optional<std::pair<uintptr_t, Range>> FindRange(uintptr_t address) {
  std::lock_guard lock(mutex);
  auto found = ranges.upper_bound(address);
  if (found == ranges.begin() || (--found, address >= found->first + found->second.size)) return {};
  return *found;
}

// Success, for either library.
constexpr struct Done {
  operator CUresult() const { return CUDA_SUCCESS; }
  operator ncclResult_t() const { return ncclSuccess; }
} kDone;

template <typename T>
Done Give(T* out, std::type_identity_t<T> value) {
  *out = value;
  return kDone;
}

template <typename Address>
Done Allocate(Address* address, size_t size) {
  EXPECT_TRUE(contexts_pushed);
  AddRange(uintptr_t(*address = Address(std::malloc(size))), size);
  return kDone;
}

Done Free(void* address) {
  EXPECT_TRUE(contexts_pushed);
  std::lock_guard waits(fake_gpu::busy);
  RemoveRange(uintptr_t(address));
  std::free(address);
  return kDone;
}

// For each of this thread's streams and events, the launches that have ended by then.
thread_local std::map<const void*, std::set<size_t>> finished_at;

void Enqueue(CUstream stream, const void* team) {
  if (!fake_gpu::launches) return;
  auto& launch = fake_gpu::launches->emplace_back(finished_at[stream]);
  if (team) launch.workspace = static_cast<const TeamHeader*>(team)->first_workspace;
  finished_at[stream].insert(fake_gpu::launches->size() - 1);
}

struct FakeWindow {
  ncclComm_t comm;
  uintptr_t offset, size;
};

const FakeWindow& Fake(ncclWindow_t window) { return *reinterpret_cast<FakeWindow*>(window); }

}  // namespace

// Without a lock, like NCCL's.
struct ncclComm {
  std::shared_ptr<World> world;
  int rank;
  uint64_t hash;
  uintptr_t first_window = kMapped + ++ids * kRegionBytes;
  std::map<uintptr_t, FakeWindow> windows{};  // By offset.
  std::future<ncclResult_t> in_progress{};

  uintptr_t Mapping(ncclWindow_t window, int peer) {
    return first_window + peer * world->machine.window_space + Fake(window).offset;
  }

  // As in NCCL's dev_runtime.cc: the first gap for the largest size, with no comparison of offsets.
  ncclResult_t Register(size_t size, ncclWindow_t* window) {
    const size_t largest = std::ranges::max(world->sizes(rank, size));
    uintptr_t offset = 0;
    for (const auto& [start, other] : windows) {
      if (start - offset >= largest) break;
      offset = (start + other.size + kGranule - 1) / kGranule * kGranule;
    }
    if (offset + largest > world->machine.window_space) return ncclInternalError;
    *window = ncclWindow_t(&(windows[offset] = {this, offset, largest}));
    AddRange(Mapping(*window, rank), size);
    return kDone;
  }

  ncclResult_t Start(auto job) {
    EXPECT_FALSE(in_progress.valid());
    if (!world->machine.is_non_blocking) return job();
    in_progress = std::async(std::launch::async, [job] {
      std::this_thread::sleep_for(std::chrono::milliseconds(5));
      return job();
    });
    return kDone;
  }
};

// This makes a signature that differs from NVIDIA's an error, and not an overload.
extern "C" {

CUresult cuDriverGetVersion(int* version) { return Give(version, 13000); }
CUresult cuDeviceGet(int* device, int ordinal) { return Give(device, ordinal); }
CUresult cuDeviceGetByPCIBusId(int* device, const char*) { return Give(device, 0); }
CUresult cuDeviceGetP2PAttribute(int* value, CUdevice_P2PAttribute, int, int) {
  return Give(value, fake_gpu::has_peer_atomics.load());
}
CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, int device) {
  if (attribute == CU_DEVICE_ATTRIBUTE_PCI_BUS_ID) return Give(value, device);
  return Give(value, attribute == CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR ? 9 : 1024);
}
CUresult cuDevicePrimaryCtxRetain(CUcontext*, int) { return ++live_objects, kDone; }
CUresult cuDevicePrimaryCtxRelease_v2(int) { return --live_objects, kDone; }
CUresult cuCtxPushCurrent_v2(CUcontext) { return ++contexts_pushed, kDone; }
CUresult cuCtxPopCurrent_v2(CUcontext*) { return --contexts_pushed, kDone; }
CUresult cuModuleLoadData(CUmodule* module, const void*) { return Allocate(module, 1); }
CUresult cuModuleUnload(CUmodule module) { return Free(module); }
CUresult cuModuleGetFunction(CUfunction* function, CUmodule module, const char*) {
  return Give(function, CUfunction(module));
}
CUresult cuModuleGetGlobal_v2(CUdeviceptr*, size_t*, CUmodule, const char*) {
  return CUDA_ERROR_NOT_FOUND;
}
CUresult cuFuncGetAttribute(int* value, CUfunction_attribute, CUfunction) {
  return Give(value, 1024);
}
CUresult cuFuncSetAttribute(CUfunction, CUfunction_attribute, int) { return kDone; }
CUresult cuLaunchKernelEx(const CUlaunchConfig* config, CUfunction function, void** parameters,
                          void**) {
  EXPECT_TRUE(FindRange(uintptr_t(function)));
  // The fake's collective kernels alone have blocks of 32 threads.
  Enqueue(config->hStream, config->blockDimX == 32 ? parameters[0] : nullptr);
  if (fake_gpu::on_launch && config->blockDimX == 32) fake_gpu::on_launch(parameters);
  return kDone;
}
CUresult cuStreamCreateWithPriority(CUstream* stream, unsigned, int) { return Allocate(stream, 1); }
CUresult cuStreamDestroy_v2(CUstream stream) { return Free(stream); }
CUresult cuEventCreate(CUevent* event, unsigned) { return Allocate(event, 1); }
CUresult cuEventDestroy_v2(CUevent event) { return Free(event); }
CUresult cuEventRecord(CUevent event, CUstream stream) {
  return finished_at[event] = finished_at[stream], kDone;
}
CUresult cuStreamWaitEvent(CUstream stream, CUevent event, unsigned) {
  return finished_at[stream].insert(finished_at[event].begin(), finished_at[event].end()), kDone;
}
CUresult cuMemAlloc_v2(CUdeviceptr* address, size_t size) { return Allocate(address, size); }
CUresult cuMemFree_v2(CUdeviceptr address) { return Free(reinterpret_cast<void*>(address)); }
CUresult cuMemAllocHost_v2(void** address, size_t size) { return Allocate(address, size); }
CUresult cuMemFreeHost(void* address) { return Free(address); }
CUresult cuMemsetD8Async(CUdeviceptr address, unsigned char value, size_t, CUstream) {
  if (address >= kMapped) return ++fake_gpu::writes_to_peers, kDone;
  return Give(reinterpret_cast<unsigned char*>(address), value);
}
CUresult cuMemcpyAsync(CUdeviceptr to, CUdeviceptr from, size_t size, CUstream stream) {
  auto [target, source] = std::pair(reinterpret_cast<void*>(to), reinterpret_cast<void*>(from));
  if (stream != CU_STREAM_PER_THREAD) fake_gpu::copies.emplace_back(target, source, size);
  return std::memcpy(target, source, size), kDone;
}
CUresult cuStreamWriteValue64_v2(CUstream, CUdeviceptr address, uint64_t value, unsigned) {
  return std::atomic_ref(*reinterpret_cast<uint64_t*>(address)).store(value), kDone;
}
CUresult cuTensorMapEncodeIm2col(CUtensorMap* descriptor, CUtensorMapDataType data_type,
                                 uint32_t rank, void* address, const uint64_t* dims,
                                 const uint64_t* byte_strides, const int* lower, const int* upper,
                                 uint32_t channels, uint32_t pixels,
                                 const uint32_t* element_strides, CUtensorMapInterleave interleave,
                                 CUtensorMapSwizzle swizzle, CUtensorMapL2promotion l2_promotion,
                                 CUtensorMapFloatOOBfill fill) {
  TensorMapFields& fields = fake_gpu::encoded;
  fields = {data_type, rank, interleave,         swizzle, l2_promotion, fill,
            {},        {},   {channels, pixels}, {},      Corners{}};
  std::copy_n(dims, rank, fields.dims.begin());
  std::copy_n(byte_strides, int(rank) - 1, fields.byte_strides.begin());
  std::copy_n(element_strides, rank, fields.element_strides.begin());
  std::copy_n(lower, int(rank) - 2, fields.im2col->lower.begin());
  std::copy_n(upper, int(rank) - 2, fields.im2col->upper.begin());
  return Give(reinterpret_cast<void**>(descriptor), address);
}
CUresult cuStreamIsCapturing(CUstream, CUstreamCaptureStatus* status) {
  return Give(status, CUstreamCaptureStatus(fake_gpu::is_capturing));
}
CUresult cuStreamSynchronize(CUstream) { return kDone; }
CUresult cuMemGetAddressRange_v2(CUdeviceptr* base, size_t* size, CUdeviceptr address) {
  auto [start, range] = FindRange(address).value();
  return Give(base, start), Give(size, range.size);
}
CUresult cuPointerGetAttribute(void* id, CUpointer_attribute, CUdeviceptr address) {
  auto found = FindRange(address);
  return found ? Give(static_cast<uint64_t*>(id), found->second.id) : CUDA_ERROR_INVALID_VALUE;
}

ncclResult_t ncclGetVersion(int* version) {
  return Give(version, jax_ext::nccl::kDeviceApiVersion);
}
const char* ncclGetErrorString(ncclResult_t) { return "planted"; }
const char* ncclGetLastError(ncclComm_t) { return ""; }
ncclResult_t ncclCommGetAsyncError(ncclComm_t comm, ncclResult_t* result) {
  if (!comm->in_progress.valid()) return Give(result, ncclSuccess);
  const bool is_ready = comm->in_progress.wait_for(Seconds(0)) == std::future_status::ready;
  return Give(result, is_ready ? comm->in_progress.get() : ncclInProgress);
}
ncclResult_t ncclMemAlloc(void** address, size_t size) {
  return fake_gpu::is_full ? ncclUnhandledCudaError : Allocate(address, size);
}
ncclResult_t ncclMemFree(void* address) { return Free(address); }

ncclResult_t ncclCommQueryProperties(ncclComm_t comm, ncclCommProperties* has) {
  EXPECT_EQ(has->version, jax_ext::nccl::kDeviceApiVersion) << "NCCL refuses a later one";
  has->rank = comm->rank, has->nRanks = comm->world->ranks;
  const fake_gpu::Machine& machine = comm->world->machine;
  has->deviceApiSupport = machine.hosts == 1 || machine.gin_back_end;
  has->nLsaTeams = machine.hosts, has->commHash = comm->hash;
  has->railedGinType = decltype(has->ginType)(machine.gin_back_end);
  if (!machine.has_only_rails) has->ginType = has->railedGinType;
  has->multimemSupport = comm->world->machine.has_multimem;
  return kDone;
}

ncclResult_t ncclCommWindowRegister(ncclComm_t comm, void*, size_t size, ncclWindow_t* window,
                                    int) {
  *window = nullptr;
  return comm->Start([=] { return comm->Register(size, window); });
}

ncclResult_t ncclCommWindowDeregister(ncclComm_t comm, ncclWindow_t window) {
  EXPECT_EQ(Fake(window).comm, comm);
  RemoveRange(comm->Mapping(window, comm->rank));
  comm->windows.erase(uintptr_t(Fake(window).offset));
  return kDone;
}

ncclResult_t ncclGetLsaDevicePointer(ncclWindow_t window, size_t offset, int place,
                                     void** address) {
  const ncclComm_t comm = Fake(window).comm;
  const int each = comm->world->ranks / comm->world->machine.hosts;
  if (place < 0 || place >= each) return ncclInvalidArgument;
  const int peer = comm->rank - comm->rank % each + place;
  return Give(address, reinterpret_cast<void*>(comm->Mapping(window, peer) + offset));
}

ncclResult_t ncclGetLsaMultimemDevicePointer(ncclWindow_t window, size_t offset, void** address) {
  return Give(address, reinterpret_cast<void*>(kMapped / 2 + Fake(window).offset + offset));
}

ncclResult_t ncclCommRegister(ncclComm_t, void*, size_t, void** handle) {
  return ++fake_gpu::buffers_for_nccl, Allocate(handle, 1);
}
ncclResult_t ncclCommDeregister(ncclComm_t, void* handle) {
  return --fake_gpu::buffers_for_nccl, Free(handle);
}
ncclResult_t ncclCommUserRank(ncclComm_t comm, int* rank) { return Give(rank, comm->rank); }
ncclResult_t ncclCommCount(ncclComm_t comm, int* ranks) { return Give(ranks, comm->world->ranks); }
ncclResult_t ncclGroupStart() { return kDone; }
ncclResult_t ncclGroupEnd() { return kDone; }
ncclResult_t ncclAllGather(const void* from, void* to, size_t, ncclDataType_t, ncclComm_t comm,
                           cudaStream_t) {
  if (fake_gpu::on_all_gather) fake_gpu::on_all_gather();
  if (comm->world->machine.gathers) {
    const auto words = comm->world->sizes(comm->rank, *static_cast<const uint64_t*>(from));
    std::ranges::copy(words, static_cast<uint64_t*>(to));
  }
  return kDone;
}
ncclResult_t ncclAllReduce(const void* from, void*, size_t count, ncclDataType_t type, ncclRedOp_t,
                           ncclComm_t, cudaStream_t) {
  return fake_gpu::all_reduces.emplace_back(from, count, type), kDone;
}

// A device communicator here is its window, and a number that no other has.
ncclResult_t ncclDevCommCreate(ncclComm_t comm, const ncclDevCommRequirements* needs,
                               ncclDevComm* device_comm) {
  EXPECT_LE(needs->size, 120) << "the oldest NCCL would overrun its copy";
  fake_gpu::required = *needs;
  fake_gpu::multimem_requests += needs->lsaMultimem;
  if (needs->lsaMultimem && comm->world->machine.refuses_multimem) return ncclUnhandledCudaError;
  return comm->Start([comm, words = reinterpret_cast<ncclWindow_t*>(device_comm)] {
    words[1] = ncclWindow_t(++ids);
    return comm->Register(1, words);
  });
}

ncclResult_t ncclDevCommDestroy(ncclComm_t comm, const ncclDevComm* device_comm) {
  return ncclCommWindowDeregister(comm, *reinterpret_cast<const ncclWindow_t*>(device_comm));
}

}  // extern "C"

void* fake_gpu::NewAllocation(size_t size) {
  const uintptr_t address = kMapped + ++ids * kRegionBytes;
  AddRange(address, size);
  return reinterpret_cast<void*>(address);
}

void fake_gpu::DeleteAllocation(void* address) { RemoveRange(uintptr_t(address)); }

std::vector<ncclComm_t> fake_gpu::NewCommunicators(int ranks, Machine machine) {
  auto world = std::make_shared<World>(ranks, machine);
  const uint64_t hash = uint64_t(getpid()) << 32 | ++ids;
  std::vector<ncclComm_t> comms;
  for (int rank = 0; rank < ranks; ++rank) comms.push_back(new ncclComm{world, rank, hash});
  return comms;
}

std::vector<uintptr_t> fake_gpu::WindowOffsets(ncclComm_t comm) {
  std::vector<uintptr_t> offsets;
  for (const auto& [offset, _] : comm->windows) offsets.push_back(offset);
  return offsets;
}

void fake_gpu::Destroy(ncclComm_t comm) {
  while (!comm->windows.empty())
    ncclCommWindowDeregister(comm, ncclWindow_t(&comm->windows.begin()->second));
  delete comm;
}
