// Turns a parameter list and this run's addresses into the bytes a launch passes to the kernel.
#pragma once

#include <span>
#include <vector>

#include "ffi/core/parameters.h"
#include "ffi/kernels/team_layout.h"

namespace jax_ext {

constexpr size_t kTensorMapBytes = 128;

using TensorMapEncoder = void (*)(const TensorMapFields&, void* address, void* descriptor);

// The ranks of a collective launch, as seen from one of them.
class Peers {
 public:
  // A TeamHeader, the ncclDevComm, then zeros.
  virtual std::span<const std::byte> Metadata() const = 0;
  // Collective: every rank passes its own buffer and learns where the others' are.
  virtual SharedLayout Share(void* buffer) = 0;

 protected:
  ~Peers() = default;
};

class PackedParameters {
 public:
  // `peers` is null for a kernel that runs on one device.
  PackedParameters(std::span<const Parameter> parameters, std::span<void* const> buffers,
                   TensorMapEncoder encode, Peers* peers);

  size_t count() const { return slots_.size(); }
  std::span<const std::byte> operator[](size_t index) const;
  // One address a parameter, as cuLaunchKernel takes them.
  std::vector<void*> Addresses();

 private:
  // A descriptor must be encoded at a multiple of 64 bytes.
  struct alignas(64) Line {
    std::byte bytes[64];
  };
  struct Slot {
    size_t line, size;
  };

  void* Reserve(size_t size);
  void Append(const void* bytes, size_t size);

  std::vector<Line> lines_;
  std::vector<Slot> slots_;
};

}  // namespace jax_ext
