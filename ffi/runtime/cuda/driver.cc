#include "ffi/runtime/cuda/driver.h"

namespace jax_ext::cuda {

const Driver& driver() {
  static const Driver loaded = [] {
    void* library = OpenDriver();
    if (!library) Fail("cannot open the NVIDIA driver: ", dlerror());
    return Driver{library};
  }();
  return loaded;
}

void FailCall(const char* call, CUresult result) {
  const char *name = nullptr, *text = nullptr;
  if (driver().error_name(result, &name) || driver().error_string(result, &text)) {
    Fail(call, " failed with code ", int(result));
  }
  Fail(call, " failed with ", name, " (", text, ")");
}

bool IsCapturing(CUstream stream) {
  CUstreamCaptureStatus status;
  Check(driver().is_capturing, stream, &status);
  return status != CU_STREAM_CAPTURE_STATUS_NONE;
}

uint64_t PointerAttribute(void* address, CUpointer_attribute attribute) {
  uint64_t value = 0;  // Narrower attributes fill its low end.
  return driver().pointer_attribute(&value, attribute, CUdeviceptr(address)) ? 0 : value;
}

}  // namespace jax_ext::cuda
