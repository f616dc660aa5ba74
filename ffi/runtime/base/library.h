#pragma once

#include <dlfcn.h>

#include "ffi/core/error.h"

namespace jax_ext {

// Both return null on failure.
void* OpenDriver();
void* FindLoadedNccl();

// A function of a library opened at run time. A missing one is an error only when it is called,
// so that version checks can speak first.
template <typename Pointer>
class LibraryFunction;

template <typename Result, typename... Args>
class LibraryFunction<Result (*)(Args...)> {
 public:
  LibraryFunction(void* library, const char* name)
      : name_(name), function_(reinterpret_cast<Result (*)(Args...)>(dlsym(library, name))) {}

  const char* name() const { return name_; }

  Result operator()(Args... args) const {
    if (!function_) Fail("the installed NVIDIA library has no ", name_, "; upgrade it");
    return function_(args...);
  }

 private:
  const char* name_;
  Result (*function_)(Args...);
};

}  // namespace jax_ext
