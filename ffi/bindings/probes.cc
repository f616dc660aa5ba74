// What tests and benchmarks use.
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "ffi/bindings/bindings.h"
#include "ffi/runtime/program.h"

namespace jax_ext {
namespace {

void StoreAttributes(StoredAttributes* stored, nb::dict attributes) {
  new (stored) StoredAttributes;
  for (auto [key, value] : attributes) {
    auto name = nb::cast<std::string>(key);
    if (nb::bytes text; nb::try_cast(value, text)) {
      stored->values[name] = std::string(text.c_str(), text.size());
    } else if (nb::isinstance<nb::int_>(value)) {
      stored->values[name] = nb::cast<int64_t>(value);
    } else {
      stored->values[name] = nb::cast<std::vector<int64_t>>(value);
    }
  }
}

void Append(Program& program, const StoredAttributes& call, const std::vector<uintptr_t>& addresses,
            bool is_started) {
  std::vector<void*> buffers;
  for (uintptr_t address : addresses) buffers.push_back(reinterpret_cast<void*>(address));
  program.Append(call, buffers, is_started);
}

}  // namespace

void DefineProbes(nb::module_& module) {
  module.attr("PACK_STATE") = Bundle(PackStateType());
  module.attr("PACK") =
      Bundle({{"instantiate", JaxExtPackInstantiate}, {"execute", JaxExtPackExecute}});

  nb::class_<StoredAttributes>(module, "Attributes").def("__init__", StoreAttributes);
  nb::class_<Program>(module, "Program")
      .def("__init__",
           [](Program* program, int ordinal, uintptr_t comm) {
             new (program) Program(Runtime::Acquire(), ordinal, ncclComm_t(comm));
           })
      .def("append", Append, nb::arg("call"), nb::arg("addresses"), nb::arg("is_started") = false)
      .def(
          "initialize",
          [](Program& program, uintptr_t stream) { program.Initialize(CUstream(stream)); },
          WithoutGil())
      .def(
          "execute", [](Program& program, uintptr_t stream) { program.Execute(CUstream(stream)); },
          WithoutGil());
}

}  // namespace jax_ext
