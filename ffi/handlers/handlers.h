// The XLA FFI entry points.
#pragma once

#include "xla/ffi/api/c_api.h"

namespace jax_ext {

// A back end must know the type of a handler's state before the handler.
struct StateType {
  XLA_FFI_TypeId* id;
  XLA_FFI_TypeInfo* info;
};
StateType GpuStateType();
StateType EndOfRunType();
StateType PackStateType();

}  // namespace jax_ext

extern "C" {

// Makes the state of any kernel's call.
XLA_FFI_Handler JaxExtInstantiate;

// A kernel on one device.
XLA_FFI_Handler JaxExtLaunchPrepare, JaxExtLaunchExecute;

// A kernel that reaches its peers.
XLA_FFI_Handler JaxExtCollectivePrepare, JaxExtCollectiveInitialize, JaxExtCollectiveExecute;
// The same, kept out of command buffers.
XLA_FFI_Handler JaxExtCollectiveExecuteUncaptured;

// Either kind on the side stream, and the wait for it.
XLA_FFI_Handler JaxExtLaunchPrepareStart, JaxExtLaunchStart;
XLA_FFI_Handler JaxExtCollectivePrepareStart, JaxExtCollectiveStart;
XLA_FFI_Handler JaxExtDoneInitialize, JaxExtDone;

// A new segment of a symmetric heap.
XLA_FFI_Handler JaxExtRegisterPrepare, JaxExtRegisterExecute;

// For the checks of the routes without a kernel.
XLA_FFI_Handler JaxExtCheckOnCpu, JaxExtCheckOnGpu;

// Does nothing: for `explain`'s messages, and to measure what XLA spends on any call.
XLA_FFI_Handler JaxExtEmptyExecute;

// For tests on the CPU: writes the packed parameters to one extra result, and launches nothing.
XLA_FFI_Handler JaxExtPackInstantiate, JaxExtPackExecute;
}
