// One GPU: its context, and the kernels loaded on it.
#pragma once

#include <array>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <string_view>

#include "ffi/core/packer.h"
#include "ffi/runtime/base/counters.h"
#include "ffi/runtime/cuda/launch_order.h"
#include "ffi/runtime/cuda/side_stream.h"

namespace jax_ext {

class FaultReporter;

struct KernelImage {
  std::string_view digest;  // Of the cubin and the symbol.
  std::string_view cubin;
  std::string_view symbol;
  int64_t capability;     // 90 for Hopper, or 0 for PTX that suits any GPU.
  std::string_view name;  // In messages.
};

struct LaunchShape {
  std::array<unsigned, 3> grid{1, 1, 1}, block{1, 1, 1}, cluster{1, 1, 1};
  unsigned shared_bytes = 0;
  // The kernel may start before the one ahead of it ends, and waits for that itself.
  bool start_early = false;
  bool cooperative = false;  // All blocks run at once, and may wait for each other.
};

class LoadedKernel {
 public:
  LoadedKernel(const KernelImage& image, int device_shared_bytes);

  // The address of one of its module's variables, or null.
  void* FindVariable(const char* name) const;
  void CheckFits(const LaunchShape& shape) const;
  int BlocksPerMultiprocessor(const LaunchShape& shape) const;
  void Launch(const LaunchShape& shape, void** parameters, CUstream stream) const;

 private:
  struct Unload {
    void operator()(CUmodule module) const { cuda::driver().unload_module(module); }
  };

  Tally loaded_{counters.modules};
  std::unique_ptr<CUmod_st, Unload> module_;
  CUfunction function_;
  int max_threads_, max_dynamic_shared_bytes_;
};

class Device {
 public:
  // Makes the device's context current on this thread while it lives. Destructors need it, so it
  // never throws; if it fails, so do the calls inside it.
  class Scope {
   public:
    explicit Scope(const Device& device);
    Scope(const Scope&) = delete;
    ~Scope();

   private:
    bool pushed_;
  };

  explicit Device(int ordinal);
  ~Device();

  int ordinal() const { return ordinal_; }

  // Equal in all processes of a host, whichever GPUs they see.
  uint64_t PciAddress() const;
  // False if the driver says that atomics do not reach that GPU. It cannot say for a hidden one.
  bool MayUseAtomicsOn(uint64_t pci_address) const;

  FaultReporter& faults();
  // Making a stream can wait for the GPU, so first ask for this before a program launches anything.
  SideStream& side_stream();
  LaunchOrder& launch_order();

  bool HasMulticast() const;

  // Whether two such kernels would leave NCCL's less than the quarter that it may take.
  bool IsCrowdedBy(const LaunchShape& shape) const;

  // Blocks that wait for each other must all be on the device at once.
  void CheckAllBlocksResident(const LoadedKernel& kernel, const LaunchShape& shape) const;

  // Kernels stay as long as this does: unloading waits for the device, and graphs may still refer
  // to them.
  const LoadedKernel& Load(const KernelImage& image);

 private:
  int Attribute(CUdevice_attribute attribute) const;
  void CheckCanRun(const KernelImage& image) const;

  int ordinal_, device_, multiprocessors_;
  CUcontext context_;
  std::mutex mutex_;
  std::map<std::string, LoadedKernel, std::less<>> kernels_;
  std::once_flag has_faults_, has_side_stream_, has_launch_order_;
  std::unique_ptr<FaultReporter> faults_;
  std::unique_ptr<SideStream> side_stream_;
  std::unique_ptr<LaunchOrder> launch_order_;
};

void EncodeWithDriver(const TensorMapFields& fields, void* address, void* descriptor);

}  // namespace jax_ext
