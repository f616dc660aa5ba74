// The part of the CUDA driver's ABI that we call. It is declared here so that the build needs no
// toolkit; ffi/tests/abi_check.cc holds it to cuda.h.
#pragma once

#include <cstddef>
#include <cstdint>

#include "ffi/runtime/base/library.h"

struct CUstream_st;

namespace jax_ext::cuda {

using Result = int;
using Context = struct OpaqueContext*;
using Function = struct OpaqueFunction*;
using Module = struct OpaqueModule*;
using Stream = CUstream_st*;

constexpr int kDeviceMultiprocessors = 16;
constexpr int kDeviceComputeMode = 20, kExclusiveProcess = 3;
constexpr int kDevicePciBus = 33;
constexpr int kDevicePciDevice = 34;
constexpr int kDevicePciDomain = 50;
constexpr int kDeviceCapabilityMajor = 75;
constexpr int kDeviceCapabilityMinor = 76;
constexpr int kDeviceMaxSharedBytes = 97;
constexpr int kFunctionMaxThreads = 0;
constexpr int kFunctionStaticSharedBytes = 1;
constexpr int kFunctionMaxDynamicSharedBytes = 8;
constexpr int kLaunchClusterDimension = 4;
constexpr int kLaunchProgrammaticSerialization = 6;
constexpr int kPeerNativeAtomics = 3;
constexpr int kPointerMemoryType = 2;
constexpr int kPointerOnDevice = 3;
constexpr int kPointerOnHost = 4;
constexpr int kPointerBufferId = 7;
constexpr uint64_t kHostMemory = 1;
constexpr unsigned kStreamNonBlocking = 1;

inline Stream ThreadStream() { return Stream(2); }

struct LaunchAttribute {
  int id;
  alignas(8) unsigned value[16];
};

struct LaunchConfig {
  unsigned grid[3], block[3], shared_bytes;
  Stream stream;
  LaunchAttribute* attributes;
  unsigned attribute_count;
};

struct Driver {
  template <typename... Args>
  using Call = LibraryFunction<Result(Args...)>;

  void* library;
  Call<int*> version{library, "cuDriverGetVersion"};
  Call<Result, const char**> error_name{library, "cuGetErrorName"};
  Call<Result, const char**> error_string{library, "cuGetErrorString"};
  Call<int*, int> device_get{library, "cuDeviceGet"};
  Call<int*, int, int> device_attribute{library, "cuDeviceGetAttribute"};
  Call<char*, int> device_uuid{library, "cuDeviceGetUuid_v2"};
  Call<int*, const char*> device_at{library, "cuDeviceGetByPCIBusId"};
  Call<int*, int, int, int> peer_attribute{library, "cuDeviceGetP2PAttribute"};
  Call<Context*, int> retain_context{library, "cuDevicePrimaryCtxRetain"};
  Call<int> release_context{library, "cuDevicePrimaryCtxRelease_v2"};
  Call<Context> push_context{library, "cuCtxPushCurrent_v2"};
  Call<Context*> pop_context{library, "cuCtxPopCurrent_v2"};
  Call<Module*, const void*> load_module{library, "cuModuleLoadData"};
  Call<Module> unload_module{library, "cuModuleUnload"};
  Call<Function*, Module, const char*> get_function{library, "cuModuleGetFunction"};
  Call<void**, size_t*, Module, const char*> get_variable{library, "cuModuleGetGlobal_v2"};
  Call<int*, int, Function> function_attribute{library, "cuFuncGetAttribute"};
  Call<Function, int, int> set_function_attribute{library, "cuFuncSetAttribute"};
  Call<const LaunchConfig*, Function, void**, void**> launch{library, "cuLaunchKernelEx"};
  Call<void**, size_t*, void*> address_range{library, "cuMemGetAddressRange_v2"};
  Call<void*, int, void*> pointer_attribute{library, "cuPointerGetAttribute"};
  Call<int*, Function, int, size_t> resident_blocks{library,
                                                    "cuOccupancyMaxActiveBlocksPerMultiprocessor"};
  Call<void**, size_t> allocate{library, "cuMemAlloc_v2"};
  Call<void**, size_t> allocate_pinned{library, "cuMemAllocHost_v2"};
  Call<void*> free{library, "cuMemFree_v2"}, free_pinned{library, "cuMemFreeHost"};
  Call<void*, const void*, size_t, Stream> copy{library, "cuMemcpyAsync"};
  Call<void*, unsigned char, size_t, Stream> set_bytes{library, "cuMemsetD8Async"};
  Call<Stream, void*, uint64_t, unsigned> write_value{library, "cuStreamWriteValue64_v2"};
  Call<Stream*, unsigned, int> create_stream{library, "cuStreamCreateWithPriority"};
  Call<Stream> destroy_stream{library, "cuStreamDestroy_v2"};
  Call<Stream, int*> is_capturing{library, "cuStreamIsCapturing"};
  Call<Stream> synchronize_stream{library, "cuStreamSynchronize"};
  Call<> synchronize_context{library, "cuCtxSynchronize"};
  Call<void*, int, uint32_t, void*, const uint64_t*, const uint64_t*, const uint32_t*,
       const uint32_t*, int, int, int, int>
      encode_tiled{library, "cuTensorMapEncodeTiled"};
  Call<void*, int, uint32_t, void*, const uint64_t*, const uint64_t*, const int*, const int*,
       uint32_t, uint32_t, const uint32_t*, int, int, int, int>
      encode_im2col{library, "cuTensorMapEncodeIm2col"};
};

const Driver& driver();

[[noreturn]] void FailCall(const char* call, Result result);

template <typename... Parameters, typename... Args>
void Check(const Driver::Call<Parameters...>& call, Args... args) {
  if (Result result = call(args...)) FailCall(call.name(), result);
}

bool IsCapturing(Stream stream);

// 0 for an address that the driver does not know.
uint64_t PointerAttribute(void* address, int attribute);
inline uint64_t BufferId(void* address) { return PointerAttribute(address, kPointerBufferId); }

}  // namespace jax_ext::cuda
