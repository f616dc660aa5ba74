// One GPU: its context, and the kernels loaded on it.
#pragma once

#include <array>
#include <map>
#include <mutex>
#include <string>
#include <string_view>

#include "ffi/core/packer.h"
#include "ffi/runtime/driver.h"

namespace jax_ext {

struct KernelImage {
  std::string_view digest;  // Of the cubin and the symbol.
  std::string_view cubin;
  std::string_view symbol;
  int64_t capability;  // 90 for Hopper.
};

struct LaunchShape {
  std::array<unsigned, 3> grid, block, cluster;
  unsigned shared_bytes;
};

class LoadedKernel {
 public:
  LoadedKernel(const KernelImage& image, int device_shared_bytes);

  void CheckFits(const LaunchShape& shape) const;
  void Launch(const LaunchShape& shape, PackedParameters& parameters, cuda::Stream stream) const;

 private:
  cuda::Function function_;
  int max_threads_, max_dynamic_shared_bytes_;
};

class Device {
 public:
  // Makes the device's context current on this thread while it lives.
  class Scope {
   public:
    explicit Scope(const Device& device);
    Scope(const Scope&) = delete;
    ~Scope();
  };

  static Device& Get(int ordinal);

  explicit Device(int ordinal);

  int Attribute(int attribute) const;

  // Kernels stay loaded: unloading waits for the device, and graphs may still refer to them.
  const LoadedKernel& Load(const KernelImage& image);

 private:
  void CheckCanRun(const KernelImage& image) const;

  int device_;
  cuda::Context context_;
  std::mutex mutex_;
  std::map<std::string, LoadedKernel, std::less<>> kernels_;
};

void EncodeWithDriver(const TensorMapFields& fields, void* address, void* descriptor);

}  // namespace jax_ext
