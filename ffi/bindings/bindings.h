// The parts of the Python module. Handles and addresses cross into Python as integers.
#pragma once

#include <nanobind/nanobind.h>

#include <memory>

#include "ffi/handlers/handlers.h"

namespace jax_ext {

namespace nb = nanobind;

using WithoutGil = nb::call_guard<nb::gil_scoped_release>;

// Keeps something alive. Any thread may drop what it holds, at any time, without the GIL.
struct Owner {
  std::shared_ptr<const void> held;
};

// As jax.ffi takes them.
nb::dict Bundle(std::initializer_list<std::pair<const char*, XLA_FFI_Handler*>> stages);
nb::dict Bundle(StateType type);

void DefineLifetime(nb::module_& module);
void DefineMemory(nb::module_& module);
void DefineViews(nb::module_& module);
void DefineNcclSupport(nb::module_& module);
void DefineProbes(nb::module_& module);

}  // namespace jax_ext
