#include "ffi/runtime/cuda/device.h"

#include <cstdio>

#include "ffi/runtime/cuda/fault_reporter.h"

namespace jax_ext {
namespace {

using cuda::Check;
using cuda::driver;

int64_t Volume(const std::array<unsigned, 3>& sides) {
  return int64_t(sides[0]) * sides[1] * sides[2];
}

template <typename T>
T& MadeOnce(const Device& device, std::once_flag& flag, std::unique_ptr<T>& made, auto&... args) {
  std::call_once(flag, [&] {
    Device::Scope scope(device);
    made = std::make_unique<T>(args...);
  });
  return *made;
}

}  // namespace

LoadedKernel::LoadedKernel(const KernelImage& image, int device_shared_bytes) {
  CUmodule module;
  // The attribute's bytes have no particular alignment; the copy has an ELF file's.
  Check(driver().load_module, &module, std::string(image.cubin).c_str());
  module_.reset(module);
  Check(driver().get_function, &function_, module, std::string(image.symbol).c_str());
  int static_bytes;
  Check(driver().function_attribute, &max_threads_, CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK,
        function_);
  Check(driver().function_attribute, &static_bytes, CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function_);
  max_dynamic_shared_bytes_ = device_shared_bytes - static_bytes;
  Check(driver().set_function_attribute, function_, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
        max_dynamic_shared_bytes_);
}

void* LoadedKernel::FindVariable(const char* name) const {
  CUdeviceptr address;
  size_t size;
  if (driver().get_variable(&address, &size, module_.get(), name)) return nullptr;
  return reinterpret_cast<void*>(address);
}

void LoadedKernel::CheckFits(const LaunchShape& shape) const {
  if (int threads = Volume(shape.block); threads > max_threads_) {
    Fail("block has ", threads, " threads, but the kernel's registers and __launch_bounds__ allow ",
         max_threads_, "; use a smaller block");
  }
  if (shape.shared_bytes > unsigned(max_dynamic_shared_bytes_)) {
    Fail("shared_memory is ", shape.shared_bytes, " bytes, but this GPU has ",
         max_dynamic_shared_bytes_, " beside the kernel's static shared memory; ask for less");
  }
}

int LoadedKernel::BlocksPerMultiprocessor(const LaunchShape& shape) const {
  int blocks;
  Check(driver().resident_blocks, &blocks, function_, Volume(shape.block), shape.shared_bytes);
  return blocks;
}

void LoadedKernel::Launch(const LaunchShape& shape, void** parameters, CUstream stream) const {
  const auto& [grid, block, cluster, shared_bytes, start_early, cooperative] = shape;
  CUlaunchAttribute attributes[3]{};
  CUlaunchConfig config{grid[0],  grid[1],      grid[2], block[0],   block[1],
                        block[2], shared_bytes, stream,  attributes, 0};
  if (auto [x, y, z] = cluster; x * y * z > 1) {
    attributes[config.numAttrs].id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION;
    attributes[config.numAttrs++].value.clusterDim = {x, y, z};
  }
  if (start_early) {
    attributes[config.numAttrs].id = CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
    attributes[config.numAttrs++].value.programmaticStreamSerializationAllowed = 1;
  }
  if (cooperative) {
    attributes[config.numAttrs].id = CU_LAUNCH_ATTRIBUTE_COOPERATIVE;
    attributes[config.numAttrs++].value.cooperative = 1;
  }
  Check(driver().launch, &config, function_, parameters, nullptr);
}

Device::Scope::Scope(const Device& device) : pushed_(!driver().push_context(device.context_)) {}

Device::Scope::~Scope() {
  CUcontext popped;
  if (pushed_) driver().pop_context(&popped);
}

Device::Device(int ordinal) : ordinal_(ordinal) {
  Check(driver().device_get, &device_, ordinal);
  multiprocessors_ = Attribute(CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT);
  Check(driver().retain_context, &context_, device_);
}

Device::~Device() {
  {
    Scope scope(*this);
    kernels_.clear();
    faults_.reset();
    side_stream_.reset();
    launch_order_.reset();
  }
  driver().release_context(device_);
}

uint64_t Device::PciAddress() const {
  return uint64_t(Attribute(CU_DEVICE_ATTRIBUTE_PCI_DOMAIN_ID)) << 16 |
         Attribute(CU_DEVICE_ATTRIBUTE_PCI_BUS_ID) << 8 |
         Attribute(CU_DEVICE_ATTRIBUTE_PCI_DEVICE_ID);
}

bool Device::MayUseAtomicsOn(uint64_t pci_address) const {
  char text[32];
  std::snprintf(text, sizeof text, "%x:%x:%x.0", unsigned(pci_address >> 16),
                unsigned(pci_address >> 8 & 255), unsigned(pci_address & 255));
  int peer, supported;
  if (pci_address == PciAddress() || driver().device_at(&peer, text)) return true;
  Check(driver().peer_attribute, &supported, CU_DEVICE_P2P_ATTRIBUTE_NATIVE_ATOMIC_SUPPORTED,
        device_, peer);
  return supported;
}

FaultReporter& Device::faults() { return MadeOnce(*this, has_faults_, faults_, *this); }
SideStream& Device::side_stream() { return MadeOnce(*this, has_side_stream_, side_stream_); }
LaunchOrder& Device::launch_order() { return MadeOnce(*this, has_launch_order_, launch_order_); }

bool Device::HasMulticast() const { return Attribute(CU_DEVICE_ATTRIBUTE_MULTICAST_SUPPORTED); }

bool Device::IsCrowdedBy(const LaunchShape& shape) const {
  return 8 * Volume(shape.grid) > 3 * multiprocessors_;
}

void Device::CheckAllBlocksResident(const LoadedKernel& kernel, const LaunchShape& shape) const {
  int64_t blocks = Volume(shape.grid);
  if (blocks <= multiprocessors_) return;
  Scope scope(*this);
  if (int most = multiprocessors_ * kernel.BlocksPerMultiprocessor(shape); blocks > most) {
    Fail("grid has ", blocks, " blocks, but those of a ",
         shape.cooperative ? "cooperative" : "collective",
         " kernel must all run at once, and this GPU holds ", most,
         "; use fewer blocks that loop over the work");
  }
}

int Device::Attribute(CUdevice_attribute attribute) const {
  int value;
  Check(driver().device_attribute, &value, attribute, device_);
  return value;
}

void Device::CheckCanRun(const KernelImage& image) const {
  constexpr int kOldestDriver = 13000;
  int version;
  Check(driver().version, &version);
  if (version < kOldestDriver) {
    Fail("the NVIDIA driver supports CUDA ", version / 1000, ".", version % 1000 / 10,
         ", but jax_ext needs CUDA 13; install driver 580 or later");
  }
  int major = Attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR);
  int minor = Attribute(CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR);
  if (image.capability && (major != image.capability / 10 || minor < image.capability % 10)) {
    Fail("the kernel was built for sm_", image.capability, ", but this GPU is sm_", major, minor,
         "; lower the program again on this machine");
  }
}

const LoadedKernel& Device::Load(const KernelImage& image) {
  std::lock_guard lock(mutex_);
  if (auto found = kernels_.find(image.digest); found != kernels_.end()) return found->second;
  CheckCanRun(image);
  Scope scope(*this);
  int shared_bytes = Attribute(CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN);
  auto loaded = kernels_.try_emplace(std::string(image.digest), image, shared_bytes).first;
  try {
    if (void* variable = loaded->second.FindVariable("jax_ext_fault_note")) {
      detail::FaultMessage* message = faults().NewMessage();
      faults().Remember(message, 0, image.name);
      CopyOrZero(this, variable, &message, sizeof message);
    }
  } catch (...) {
    kernels_.erase(loaded);
    throw;
  }
  return loaded->second;
}

void EncodeWithDriver(const TensorMapFields& fields, void* address, void* descriptor) {
  auto encode = [&](const auto& function, auto... box) {
    Check(function, static_cast<CUtensorMap*>(descriptor), CUtensorMapDataType(fields.data_type),
          fields.rank, address, fields.dims.data(), fields.byte_strides.data(), box...,
          fields.element_strides.data(), CUtensorMapInterleave(fields.interleave),
          CUtensorMapSwizzle(fields.swizzle), CUtensorMapL2promotion(fields.l2_promotion),
          CUtensorMapFloatOOBfill(fields.fill));
  };
  if (!fields.im2col) return encode(driver().encode_tiled, fields.box.data());
  encode(driver().encode_im2col, fields.im2col->lower.data(), fields.im2col->upper.data(),
         fields.box[0], fields.box[1]);
}

}  // namespace jax_ext
