#include "ffi/tests/fake_gpu.h"

#include <unistd.h>

#include <algorithm>
#include <barrier>
#include <cstring>
#include <map>
#include <memory>
#include <set>

#include "ffi/tests/check.h"

using namespace jax_ext;
using fake_gpu::live_objects;

void* jax_ext::OpenDriver() { return dlopen(nullptr, RTLD_NOW); }
void* jax_ext::FindLoadedNccl() { return dlopen(nullptr, RTLD_NOW); }

namespace {

// Windows map nothing, but have addresses that no allocation has.
constexpr uintptr_t kWindowBytes = 1ull << 32, kRankBytes = 1ull << 44, kMapped = 1ull << 60;

struct World {
  explicit World(int ranks) : ranks(ranks), barrier(ranks) {}

  int ranks;
  std::barrier<> barrier;
};

struct FakeWindow {
  nccl::Comm comm;
  uintptr_t base;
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
  uintptr_t first_window = kMapped + ++ids * 8 * kRankBytes;
  std::map<uintptr_t, FakeWindow> windows{};

  uintptr_t Mapping(const FakeWindow& window, int peer) { return window.base + peer * kRankBytes; }
};

extern "C" {

using cuda::Stream;

int cuDriverGetVersion(int* version) { return Give(version, 13000); }
int cuDeviceGet(int* device, int ordinal) { return Give(device, ordinal); }
int cuDeviceGetAttribute(int* value, int attribute, int) {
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

int ncclGetVersion(int* version) { return Give(version, nccl::kLayoutVersion); }
int ncclMemAlloc(void** address, size_t size) {
  return fake_gpu::is_full ? 1 : Allocate(address, size);
}
int ncclMemFree(void* address) { return Free(address); }

int ncclCommQueryProperties(nccl::Comm comm, nccl::Properties* properties) {
  properties->rank = comm->rank, properties->ranks = comm->world->ranks;
  properties->device_api = true, properties->lsa_teams = 1, properties->hash = comm->hash;
  return 0;
}

int ncclCommWindowRegister(nccl::Comm comm, void*, size_t size, FakeWindow** window, int) {
  comm->world->barrier.arrive_and_wait();
  uintptr_t base = comm->first_window;
  while (comm->windows.contains(base)) base += kWindowBytes;
  *window = &(comm->windows[base] = {comm, base});
  AddRange(comm->Mapping(**window, comm->rank), size);
  return 0;
}

int ncclCommWindowDeregister(nccl::Comm comm, FakeWindow* window) {
  CHECK(window->comm == comm);
  RemoveRange(comm->Mapping(*window, comm->rank));
  comm->windows.erase(uintptr_t(window->base));
  return 0;
}

int ncclGetPeerDevicePointer(FakeWindow* window, size_t offset, int peer, uintptr_t* address) {
  return Give(address, window->comm->Mapping(*window, peer) + offset);
}

// A device communicator here is its window, and a number that no other has.
int ncclDevCommCreate(nccl::Comm comm, const void*, FakeWindow** device_comm) {
  device_comm[1] = reinterpret_cast<FakeWindow*>(++ids);
  return ncclCommWindowRegister(comm, nullptr, 1, device_comm, 0);
}

int ncclDevCommDestroy(nccl::Comm comm, FakeWindow* const* device_comm) {
  return ncclCommWindowDeregister(comm, *device_comm);
}

}  // extern "C"

std::vector<nccl::Comm> fake_gpu::NewCommunicators(int ranks) {
  auto world = std::make_shared<World>(ranks);
  const uint64_t hash = uint64_t(getpid()) << 32 | ++ids;
  std::vector<nccl::Comm> comms;
  for (int rank = 0; rank < ranks; ++rank) comms.push_back(new nccl::OpaqueComm{world, rank, hash});
  return comms;
}

std::vector<uintptr_t> fake_gpu::WindowOffsets(nccl::Comm comm) {
  std::vector<uintptr_t> offsets;
  for (const auto& [base, _] : comm->windows) offsets.push_back(base - comm->first_window);
  return offsets;
}

void fake_gpu::Destroy(nccl::Comm comm) {
  while (!comm->windows.empty()) ncclCommWindowDeregister(comm, &comm->windows.begin()->second);
  delete comm;
}
