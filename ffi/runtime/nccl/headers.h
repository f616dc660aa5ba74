// NCCL's own headers, and what an incomplete or older set of them lacks.
#pragma once

#include <cuda.h>

// nccl.h includes the CUDA runtime's headers for two handles. Those need the crt and cccl packages.
#if !__has_include(<crt/host_config.h>) || !__has_include(<nv/target>)
#define __CUDA_RUNTIME_H__
#define __CUDA_FP16_H__
using cudaStream_t = CUstream;
using cudaEvent_t = CUevent;
#endif
#include <nccl.h>

#if NCCL_VERSION_CODE >= NCCL_VERSION(2, 32, 0)
#include <nccl_device/host.h>
#else
// JAX and PyTorch bring an older NCCL, and a module built beside it must serve a newer one. These
// are 2.32's layouts and defaults, with its names for the fields that we use.
#ifndef NCCL_API_MAGIC
#define NCCL_API_MAGIC 0xcafebeef
#endif
#define NCCL_DEV_COMM_REQUIREMENTS_INITIALIZER \
  {                                            \
  }

struct ncclCommProperties {
  size_t size;
  unsigned magic, version;
  int rank, nRanks, devices[2];
  bool deviceApiSupport, multimemSupport;
  int ginType, nLsaTeams, unread, railedGinType;
  uint64_t commHash;
  char unread_tail[88];
};

enum ncclGinConnectionType_t {
  NCCL_GIN_CONNECTION_NONE,
  NCCL_GIN_CONNECTION_FULL,
  NCCL_GIN_CONNECTION_RAIL
};

struct ncclDevCommRequirements {
  size_t size;
  unsigned magic = NCCL_API_MAGIC, version;
  void* lists[2];
  bool lsaMultimem;
  int barrierCount, lsaBarrierCount, railGinBarrierCount, unused[3];
  int ginContextCount = 4, ginSignalCount, ginCounterCount;
  ncclGinConnectionType_t ginConnectionType;
  int unused_gin[2], gin_traffic_class = NCCL_CONFIG_UNDEF_INT, worldGinBarrierCount;
  bool gin_strong_signals = true, gin_va_signals = true;
  int gin_stride = 1, unused_tail[9];
};

extern "C" {
ncclResult_t ncclCommQueryProperties(ncclComm_t, ncclCommProperties*);
ncclResult_t ncclDevCommCreate(ncclComm_t, const ncclDevCommRequirements*, struct ncclDevComm*);
ncclResult_t ncclDevCommDestroy(ncclComm_t, const ncclDevComm*);
ncclResult_t ncclGetLsaDevicePointer(ncclWindow_t, size_t, int, void**);
ncclResult_t ncclGetLsaMultimemDevicePointer(ncclWindow_t, size_t, void**);
}
#endif
