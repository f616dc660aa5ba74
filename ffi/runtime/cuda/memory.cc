#include "ffi/runtime/cuda/memory.h"

#include <cstring>

#include "ffi/runtime/nccl/api.h"

namespace jax_ext {

using cuda::driver;

Memory::Memory(const Device* device, Kind kind, size_t size, Counter& counter)
    : device_(device), kind_(kind), data_(Allocate(device, kind, size)), tally_(counter, size) {}

void* Memory::Allocate(const Device* device, Kind kind, size_t size) {
  size_t padded = RoundUp(std::max<size_t>(size, 1), kAlignment);
  void* data = nullptr;
  bool failed = false;
  if (!device) {
    data = std::aligned_alloc(kAlignment, padded);
  } else {
    Device::Scope scope(*device);
    if (kind == kDevice) failed = driver().allocate(reinterpret_cast<CUdeviceptr*>(&data), padded);
    if (kind == kShareable) failed = nccl::api().allocate(&data, padded);
    if (kind == kPinned) failed = driver().allocate_pinned(&data, padded);
    // NCCL's status does not tell a full GPU from a failed one.
    if (failed) cuda::Synchronize(CU_STREAM_PER_THREAD);
  }
  if (failed || !data) {
    Fail<OutOfMemory>(
        "there is no room for ", size, " bytes of ",
        !device || kind == kPinned ? "host memory" : Concat("GPU memory; ", kHowToLeaveRoom));
  }
  return data;
}

Memory::~Memory() {
  if (!device_) {
    std::free(data_);
    return;
  }
  Device::Scope scope(*device_);
  if (kind_ == kDevice) driver().free(CUdeviceptr(data_));
  if (kind_ == kShareable) nccl::api().free(data_);
  if (kind_ == kPinned) driver().free_pinned(data_);
}

void CopyOrZero(const Device* device, void* destination, const void* source, size_t size) {
  if (!device) {
    source ? std::memcpy(destination, source, size) : std::memset(destination, 0, size);
    return;
  }
  Device::Scope scope(*device);
  CUstream stream = CU_STREAM_PER_THREAD;
  if (source) {
    cuda::Check(driver().copy, CUdeviceptr(destination), CUdeviceptr(source), size, stream);
  } else {
    cuda::Zero(destination, size, stream);
  }
  cuda::Synchronize(stream);
}

std::optional<PinnedAddresses> FindPinned(const Device& device, std::byte* address, size_t size) {
  Device::Scope scope(device);
  if (cuda::PointerAttribute(address, CU_POINTER_ATTRIBUTE_MEMORY_TYPE) != CU_MEMORYTYPE_HOST ||
      cuda::BufferId(address) != cuda::BufferId(address + size - 1)) {
    return std::nullopt;
  }
  PinnedAddresses found{cuda::PointerAttribute(address, CU_POINTER_ATTRIBUTE_HOST_POINTER),
                        cuda::PointerAttribute(address, CU_POINTER_ATTRIBUTE_DEVICE_POINTER)};
  return found.host && found.device ? std::optional(found) : std::nullopt;
}

}  // namespace jax_ext
