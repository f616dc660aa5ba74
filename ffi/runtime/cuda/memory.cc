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
  int status = 0;
  if (!device) {
    data = std::aligned_alloc(kAlignment, padded);
  } else {
    Device::Scope scope(*device);
    status = kind == kDevice      ? driver().allocate(&data, padded)
             : kind == kShareable ? nccl::api().allocate(&data, padded)
                                  : driver().allocate_pinned(&data, padded);
    // NCCL's status does not tell a full GPU from a failed one.
    if (status) cuda::Check(driver().synchronize_stream, cuda::ThreadStream());
  }
  if (status || !data) {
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
  if (kind_ == kDevice) driver().free(data_);
  if (kind_ == kShareable) nccl::api().free(data_);
  if (kind_ == kPinned) driver().free_pinned(data_);
}

void CopyOrZero(const Device* device, void* destination, const void* source, size_t size) {
  if (!device) {
    source ? std::memcpy(destination, source, size) : std::memset(destination, 0, size);
    return;
  }
  Device::Scope scope(*device);
  cuda::Stream stream = cuda::ThreadStream();
  if (source) {
    cuda::Check(driver().copy, destination, source, size, stream);
  } else {
    cuda::Check(driver().set_bytes, destination, 0, size, stream);
  }
  cuda::Check(driver().synchronize_stream, stream);
}

std::optional<PinnedAddresses> FindPinned(const Device& device, std::byte* address, size_t size) {
  Device::Scope scope(device);
  if (cuda::PointerAttribute(address, cuda::kPointerMemoryType) != cuda::kHostMemory ||
      cuda::BufferId(address) != cuda::BufferId(address + size - 1)) {
    return std::nullopt;
  }
  PinnedAddresses found{cuda::PointerAttribute(address, cuda::kPointerOnHost),
                        cuda::PointerAttribute(address, cuda::kPointerOnDevice)};
  return found.host && found.device ? std::optional(found) : std::nullopt;
}

}  // namespace jax_ext
