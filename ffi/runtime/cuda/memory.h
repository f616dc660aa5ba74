#pragma once

#include <optional>

#include "ffi/runtime/base/counters.h"
#include "ffi/runtime/cuda/device.h"

namespace jax_ext {

// What XLA's own buffers have.
constexpr size_t kAlignment = 256;

constexpr auto kHowToLeaveRoom =
    "leave room beside XLA's preallocation: lower XLA_CLIENT_MEM_FRACTION from its 0.75, or set "
    "XLA_PYTHON_CLIENT_PREALLOCATE=false";

constexpr size_t RoundUp(size_t bytes, size_t step) { return (bytes + step - 1) / step * step; }

struct OutOfMemory : std::bad_alloc {
  explicit OutOfMemory(std::string message) : message(std::move(message)) {}
  const char* what() const noexcept override { return message.c_str(); }

  std::string message;
};

// One uninitialised allocation. Freeing it can wait for the GPU.
class Memory {
 public:
  enum Kind {
    kDevice,
    kShareable,  // Device memory that NCCL can make a window of.
    kPinned,     // Host memory that every GPU maps.
  };

  // Without a device, every kind is ordinary host memory.
  Memory(const Device* device, Kind kind, size_t size, Counter& counter);
  ~Memory();

  std::byte* data() const { return static_cast<std::byte*>(data_); }

 private:
  static void* Allocate(const Device* device, Kind kind, size_t size);

  const Device* device_;
  Kind kind_;
  void* data_;
  Tally tally_;
};

// Copies from `source`, or writes zeros if that is null, and waits until it is done.
void CopyOrZero(const Device* device, void* destination, const void* source, size_t size);

struct PinnedAddresses {
  uintptr_t host, device;
};

// If the bytes at `address` are pinned host memory, where the host and the device see them.
std::optional<PinnedAddresses> FindPinned(const Device& device, std::byte* address, size_t size);

}  // namespace jax_ext
