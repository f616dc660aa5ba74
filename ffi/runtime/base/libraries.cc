// Apart from the rest, so that tests can link a fake GPU in its place.
#include "ffi/runtime/base/library.h"

namespace jax_ext {

void* OpenDriver() { return dlopen("libcuda.so.1", RTLD_NOW); }

void* FindLoadedNccl() { return dlopen("libnccl.so.2", RTLD_NOW | RTLD_NOLOAD); }

}  // namespace jax_ext
