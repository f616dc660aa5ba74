#include "ffi/testing/fake_gpu.h"

#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <future>
#include <map>
#include <memory>
#include <set>

#include "ffi/runtime/base/timeout.h"
#include "ffi/runtime/cuda/driver.h"
#include "ffi/testing/check.h"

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

struct FakeWindow {
  nccl::Comm comm;
  uintptr_t offset, size;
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
  CHECK(ranges.try_emplace(base, Range{size, ++ids}).second);
  ++live_objects;
}

void RemoveRange(uintptr_t base) {
  std::lock_guard lock(mutex);
  CHECK(ranges.erase(base));
  --live_objects;
}

std::optional<std::pair<uintptr_t, Range>> FindRange(uintptr_t address) {
  std::lock_guard lock(mutex);
  auto found = ranges.upper_bound(address);
  if (found == ranges.begin() || (--found, address >= found->first + found->second.size)) return {};
  return *found;
}

int Allocate(void** address, size_t size) {
  CHECK(contexts_pushed);
  AddRange(uintptr_t(*address = std::malloc(size)), size);
  return 0;
}

int Free(void* address) {
  CHECK(contexts_pushed);
  std::lock_guard waits(fake_gpu::busy);
  RemoveRange(uintptr_t(address));
  std::free(address);
  return 0;
}

template <typename T>
int Give(T* out, std::type_identity_t<T> value) {
  *out = value;
  return 0;
}

}  // namespace

// Without a lock, like NCCL's.
struct nccl::OpaqueComm {
  std::shared_ptr<World> world;
  int rank;
  uint64_t hash;
  uintptr_t first_window = kMapped + ++ids * kRegionBytes;
  std::map<uintptr_t, FakeWindow> windows{};  // By offset.
  std::future<int> in_progress{};

  uintptr_t Mapping(const FakeWindow& window, int peer) {
    return first_window + peer * world->machine.window_space + window.offset;
  }

  // As in NCCL's dev_runtime.cc: the first gap for the largest size, with no comparison of offsets.
  int Register(size_t size, FakeWindow** window) {
    const size_t largest = std::ranges::max(world->sizes(rank, size));
    uintptr_t offset = 0;
    for (const auto& [start, other] : windows) {
      if (start - offset >= largest) break;
      offset = (start + other.size + kGranule - 1) / kGranule * kGranule;
    }
    if (offset + largest > world->machine.window_space) return 3;
    *window = &(windows[offset] = {this, offset, largest});
    AddRange(Mapping(**window, rank), size);
    return 0;
  }

  int Start(auto job) {
    CHECK(!in_progress.valid());
    if (!world->machine.is_non_blocking) return job();
    in_progress = std::async(std::launch::async, [job] {
      std::this_thread::sleep_for(std::chrono::milliseconds(5));
      return job();
    });
    return 0;
  }
};

extern "C" {

using cuda::Stream;

int cuDriverGetVersion(int* version) { return Give(version, 13000); }
int cuDeviceGet(int* device, int ordinal) { return Give(device, ordinal); }
int cuDeviceGetByPCIBusId(int* device, const char*) { return Give(device, 0); }
int cuDeviceGetP2PAttribute(int* value, int, int, int) {
  return Give(value, fake_gpu::has_peer_atomics.load());
}
int cuDeviceGetAttribute(int* value, int attribute, int device) {
  if (attribute == cuda::kDevicePciBus) return Give(value, device);
  return Give(value, attribute == cuda::kDeviceCapabilityMajor ? 9 : 1024);
}
int cuDevicePrimaryCtxRetain(cuda::Context*, int) { return ++live_objects, 0; }
int cuDevicePrimaryCtxRelease_v2(int) { return --live_objects, 0; }
int cuCtxPushCurrent_v2(cuda::Context) { return ++contexts_pushed, 0; }
int cuCtxPopCurrent_v2(cuda::Context*) { return --contexts_pushed, 0; }
int cuModuleLoadData(void** module, const void*) { return Allocate(module, 1); }
int cuModuleUnload(void* module) { return Free(module); }
int cuModuleGetFunction(void** function, void* module, const char*) {
  return Give(function, module);
}
int cuModuleGetGlobal_v2(void**, size_t*, void*, const char*) { return 500; }
int cuFuncGetAttribute(int* value, int, void*) { return Give(value, 1024); }
int cuFuncSetAttribute(void*, int, int) { return 0; }
int cuLaunchKernelEx(const cuda::LaunchConfig*, void* function, void**, void**) {
  CHECK(FindRange(uintptr_t(function)));
  return 0;
}
int cuMemAlloc_v2(void** address, size_t size) { return Allocate(address, size); }
int cuMemFree_v2(void* address) { return Free(address); }
int cuMemAllocHost_v2(void** address, size_t size) { return Allocate(address, size); }
int cuMemFreeHost(void* address) { return Free(address); }
int cuMemsetD8Async(void* address, unsigned char value, size_t, Stream) {
  return Give(static_cast<unsigned char*>(address), value);
}
int cuStreamWriteValue64_v2(Stream, uint64_t* address, uint64_t value, unsigned) {
  return Give(address, value);
}
int cuTensorMapEncodeIm2col(void** descriptor, uint32_t data_type, uint32_t rank, void* address,
                            const uint64_t* dims, const uint64_t* byte_strides, const int* lower,
                            const int* upper, uint32_t channels, uint32_t pixels,
                            const uint32_t* element_strides, uint32_t interleave, uint32_t swizzle,
                            uint32_t l2_promotion, uint32_t fill) {
  TensorMapFields& fields = fake_gpu::encoded;
  fields = {data_type, rank, interleave,         swizzle, l2_promotion, fill,
            {},        {},   {channels, pixels}, {},      Corners{}};
  std::copy_n(dims, rank, fields.dims.begin());
  std::copy_n(byte_strides, rank - 1, fields.byte_strides.begin());
  std::copy_n(element_strides, rank, fields.element_strides.begin());
  std::copy_n(lower, rank - 2, fields.im2col->lower.begin());
  std::copy_n(upper, rank - 2, fields.im2col->upper.begin());
  return Give(descriptor, address);
}
int cuStreamIsCapturing(Stream, int* status) { return Give(status, fake_gpu::is_capturing); }
int cuStreamSynchronize(Stream) { return 0; }
int cuMemGetAddressRange_v2(uintptr_t* base, size_t* size, uintptr_t address) {
  auto [start, range] = FindRange(address).value();
  return Give(base, start) + Give(size, range.size);
}
int cuPointerGetAttribute(uint64_t* id, int, uintptr_t address) {
  auto found = FindRange(address);
  return found ? Give(id, found->second.id) : 1;
}

int ncclGetVersion(int* version) { return Give(version, nccl::kDeviceApiVersion); }
const char* ncclGetErrorString(int) { return "planted"; }
const char* ncclGetLastError(nccl::Comm) { return ""; }
int ncclCommGetAsyncError(nccl::Comm comm, int* result) {
  if (!comm->in_progress.valid()) return Give(result, 0);
  const bool is_ready = comm->in_progress.wait_for(Seconds(0)) == std::future_status::ready;
  return Give(result, is_ready ? comm->in_progress.get() : nccl::kInProgress);
}
int ncclMemAlloc(void** address, size_t size) {
  return fake_gpu::is_full ? 1 : Allocate(address, size);
}
int ncclMemFree(void* address) { return Free(address); }

int ncclCommQueryProperties(nccl::Comm comm, nccl::Properties* properties) {
  properties->rank = comm->rank, properties->ranks = comm->world->ranks;
  properties->device_api = true, properties->lsa_teams = 1, properties->hash = comm->hash;
  properties->multimem = comm->world->machine.has_multimem;
  return 0;
}

int ncclCommWindowRegister(nccl::Comm comm, void*, size_t size, FakeWindow** window, int) {
  *window = nullptr;
  return comm->Start([=] { return comm->Register(size, window); });
}

int ncclCommWindowDeregister(nccl::Comm comm, FakeWindow* window) {
  CHECK(window->comm == comm);
  RemoveRange(comm->Mapping(*window, comm->rank));
  comm->windows.erase(uintptr_t(window->offset));
  return 0;
}

int ncclGetPeerDevicePointer(FakeWindow* window, size_t offset, int peer, uintptr_t* address) {
  return Give(address, window->comm->Mapping(*window, peer) + offset);
}

int ncclGetLsaMultimemDevicePointer(FakeWindow* window, size_t offset, uintptr_t* address) {
  return Give(address, kMapped / 2 + window->offset + offset);
}

// A device communicator here is its window, and a number that no other has.
int ncclDevCommCreate(nccl::Comm comm, const nccl::Requirements* needs, FakeWindow** device_comm) {
  fake_gpu::multimem_requests += needs->lsa_multimem;
  if (needs->lsa_multimem && comm->world->machine.refuses_multimem) return 1;
  return comm->Start([=] {
    device_comm[1] = reinterpret_cast<FakeWindow*>(++ids);
    return comm->Register(1, device_comm);
  });
}

int ncclDevCommDestroy(nccl::Comm comm, FakeWindow* const* device_comm) {
  return ncclCommWindowDeregister(comm, *device_comm);
}

}  // extern "C"

void* fake_gpu::NewAllocation(size_t size) {
  const uintptr_t address = kMapped + ++ids * kRegionBytes;
  AddRange(address, size);
  return reinterpret_cast<void*>(address);
}

void fake_gpu::DeleteAllocation(void* address) { RemoveRange(uintptr_t(address)); }

std::vector<nccl::Comm> fake_gpu::NewCommunicators(int ranks, Machine machine) {
  auto world = std::make_shared<World>(ranks, machine);
  const uint64_t hash = uint64_t(getpid()) << 32 | ++ids;
  std::vector<nccl::Comm> comms;
  for (int rank = 0; rank < ranks; ++rank) comms.push_back(new nccl::OpaqueComm{world, rank, hash});
  return comms;
}

std::vector<uintptr_t> fake_gpu::WindowOffsets(nccl::Comm comm) {
  std::vector<uintptr_t> offsets;
  for (const auto& [offset, _] : comm->windows) offsets.push_back(offset);
  return offsets;
}

void fake_gpu::Destroy(nccl::Comm comm) {
  while (!comm->windows.empty()) ncclCommWindowDeregister(comm, &comm->windows.begin()->second);
  delete comm;
}
