// The functions of the CUDA driver that we call. It is opened at run time, so that the module
// imports on a machine without one.
#pragma once

#include <cuda.h>
#include <cudaTypedefs.h>

#include "ffi/runtime/base/library.h"

namespace jax_ext::cuda {

// Symbols and types both name a version, as cuda.h's plain names move on to newer symbols that an
// older driver lacks.
struct Driver {
  template <typename Pointer>
  using Function = LibraryFunction<Pointer>;

  void* library;
  Function<PFN_cuDriverGetVersion_v2020> version{library, "cuDriverGetVersion"};
  Function<PFN_cuGetErrorName_v6000> error_name{library, "cuGetErrorName"};
  Function<PFN_cuGetErrorString_v6000> error_string{library, "cuGetErrorString"};
  Function<PFN_cuDeviceGet_v2000> device_get{library, "cuDeviceGet"};
  Function<PFN_cuDeviceGetAttribute_v2000> device_attribute{library, "cuDeviceGetAttribute"};
  Function<PFN_cuDeviceGetUuid_v11040> device_uuid{library, "cuDeviceGetUuid_v2"};
  Function<PFN_cuDeviceGetByPCIBusId_v4010> device_at{library, "cuDeviceGetByPCIBusId"};
  Function<PFN_cuDeviceGetP2PAttribute_v8000> peer_attribute{library, "cuDeviceGetP2PAttribute"};
  Function<PFN_cuDevicePrimaryCtxRetain_v7000> retain_context{library, "cuDevicePrimaryCtxRetain"};
  Function<PFN_cuDevicePrimaryCtxRelease_v11000> release_context{library,
                                                                 "cuDevicePrimaryCtxRelease_v2"};
  Function<PFN_cuCtxPushCurrent_v4000> push_context{library, "cuCtxPushCurrent_v2"};
  Function<PFN_cuCtxPopCurrent_v4000> pop_context{library, "cuCtxPopCurrent_v2"};
  Function<PFN_cuModuleLoadData_v2000> load_module{library, "cuModuleLoadData"};
  Function<PFN_cuModuleUnload_v2000> unload_module{library, "cuModuleUnload"};
  Function<PFN_cuModuleGetFunction_v2000> get_function{library, "cuModuleGetFunction"};
  Function<PFN_cuModuleGetGlobal_v3020> get_variable{library, "cuModuleGetGlobal_v2"};
  Function<PFN_cuFuncGetAttribute_v2020> function_attribute{library, "cuFuncGetAttribute"};
  Function<PFN_cuFuncSetAttribute_v9000> set_function_attribute{library, "cuFuncSetAttribute"};
  Function<PFN_cuLaunchKernelEx_v11060> launch{library, "cuLaunchKernelEx"};
  Function<PFN_cuMemGetAddressRange_v3020> address_range{library, "cuMemGetAddressRange_v2"};
  Function<PFN_cuPointerGetAttribute_v4000> pointer_attribute{library, "cuPointerGetAttribute"};
  Function<PFN_cuOccupancyMaxActiveBlocksPerMultiprocessor_v6050> resident_blocks{
      library, "cuOccupancyMaxActiveBlocksPerMultiprocessor"};
  Function<PFN_cuMemAlloc_v3020> allocate{library, "cuMemAlloc_v2"};
  Function<PFN_cuMemAllocHost_v3020> allocate_pinned{library, "cuMemAllocHost_v2"};
  Function<PFN_cuMemFree_v3020> free{library, "cuMemFree_v2"};
  Function<PFN_cuMemFreeHost_v2000> free_pinned{library, "cuMemFreeHost"};
  Function<PFN_cuMemcpyAsync_v4000> copy{library, "cuMemcpyAsync"};
  Function<PFN_cuMemsetD8Async_v3020> set_bytes{library, "cuMemsetD8Async"};
  Function<PFN_cuStreamWriteValue64_v11070> write_value{library, "cuStreamWriteValue64_v2"};
  Function<PFN_cuStreamCreateWithPriority_v5050> create_stream{library,
                                                               "cuStreamCreateWithPriority"};
  Function<PFN_cuStreamDestroy_v4000> destroy_stream{library, "cuStreamDestroy_v2"};
  Function<PFN_cuStreamWaitEvent_v3020> wait_event{library, "cuStreamWaitEvent"};
  Function<PFN_cuEventCreate_v2000> create_event{library, "cuEventCreate"};
  Function<PFN_cuEventRecord_v2000> record_event{library, "cuEventRecord"};
  Function<PFN_cuEventDestroy_v4000> destroy_event{library, "cuEventDestroy_v2"};
  Function<PFN_cuStreamIsCapturing_v10000> is_capturing{library, "cuStreamIsCapturing"};
  Function<PFN_cuStreamSynchronize_v2000> synchronize_stream{library, "cuStreamSynchronize"};
  Function<PFN_cuCtxSynchronize_v2000> synchronize_context{library, "cuCtxSynchronize"};
  Function<PFN_cuTensorMapEncodeTiled_v12000> encode_tiled{library, "cuTensorMapEncodeTiled"};
  Function<PFN_cuTensorMapEncodeIm2col_v12000> encode_im2col{library, "cuTensorMapEncodeIm2col"};
};

const Driver& driver();

[[noreturn]] void FailCall(const char* call, CUresult result);

void Check(const auto& function, auto... args) {
  if (CUresult result = function(args...)) FailCall(function.name(), result);
}

inline void Synchronize(CUstream stream) { Check(driver().synchronize_stream, stream); }

inline void Zero(void* address, size_t size, CUstream stream) {
  Check(driver().set_bytes, CUdeviceptr(address), 0, size, stream);
}

inline void Write(uint64_t* address, uint64_t value, CUstream stream) {
  Check(driver().write_value, stream, CUdeviceptr(address), value, CU_STREAM_WRITE_VALUE_DEFAULT);
}

// Its kernels get free multiprocessors first, and other streams' queues do not block it.
inline CUstream NewUrgentStream() {
  constexpr int kUrgent = -100;  // The driver lowers this to the highest priority there is.
  CUstream stream;
  Check(driver().create_stream, &stream, CU_STREAM_NON_BLOCKING, kUrgent);
  return stream;
}

bool IsCapturing(CUstream stream);

// 0 for an address that the driver does not know.
uint64_t PointerAttribute(void* address, CUpointer_attribute attribute);
inline uint64_t BufferId(void* address) {
  return PointerAttribute(address, CU_POINTER_ATTRIBUTE_BUFFER_ID);
}

}  // namespace jax_ext::cuda
