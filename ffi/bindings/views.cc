// Hands memory to NumPy and to JAX, which keep its owner for as long as they use it.
#include <nanobind/ndarray.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/vector.h>

#include <mutex>
#include <optional>
#include <set>

#include "ffi/bindings/bindings.h"

namespace jax_ext {
namespace {

template <typename Byte>
nb::ndarray<nb::numpy, Byte> NumpyBytes(nb::handle owner, uintptr_t address, size_t bytes) {
  return {reinterpret_cast<void*>(address), {bytes}, owner};
}

// Marks an address as one that JAX has got from us, while it lives.
class Loan {
 public:
  explicit Loan(uintptr_t address) {
    std::lock_guard lock(mutex_);
    entry_ = addresses_.insert(address);
  }
  Loan(const Loan&) = delete;
  ~Loan() {
    std::lock_guard lock(mutex_);
    addresses_.erase(entry_);
  }

  static bool Any() {
    std::lock_guard lock(mutex_);
    return !addresses_.empty();
  }
  static bool Covers(uintptr_t address) {
    std::lock_guard lock(mutex_);
    return addresses_.contains(address);
  }

 private:
  // Never destroyed: XLA's threads may still release arrays while the process exits.
  static inline std::mutex& mutex_ = *new std::mutex;
  static inline std::multiset<uintptr_t>& addresses_ = *new std::multiset<uintptr_t>;
  std::multiset<uintptr_t>::iterator entry_;
};

// nanobind's own capsules take the GIL when they are released. XLA releases on its own threads
// when a run ends, and during the interpreter's exit that would abort the process.
struct ManagedTensor {
  // DLManagedTensor, the form that JAX reads.
  nb::dlpack::dltensor tensor;
  void* context;
  void (*deleter)(ManagedTensor*);

  Owner owner;
  std::vector<int64_t> shape;
  std::optional<Loan> loan;
};

// A consumer renames the capsule, and calls the deleter itself.
constexpr auto kUnconsumed = "dltensor";

void DestroyCapsule(PyObject* capsule) {
  if (!PyCapsule_IsValid(capsule, kUnconsumed)) return;
  nb::error_scope keeps_exception;
  delete static_cast<ManagedTensor*>(PyCapsule_GetPointer(capsule, kUnconsumed));
}

nb::object DlpackCapsule(const Owner& owner, uintptr_t address, std::vector<int64_t> shape,
                         std::pair<uint8_t, uint8_t> code_and_bits, std::pair<int, int> device) {
  auto managed = std::make_unique<ManagedTensor>();
  managed->deleter = [](ManagedTensor* self) { delete self; };
  managed->owner = owner;
  managed->loan.emplace(address);
  managed->shape = std::move(shape);
  managed->tensor = {.data = reinterpret_cast<void*>(address),
                     .device = {device.first, device.second},
                     .ndim = int32_t(managed->shape.size()),
                     .dtype = {code_and_bits.first, code_and_bits.second, 1},
                     .shape = managed->shape.data()};
  PyObject* capsule = PyCapsule_New(managed.get(), kUnconsumed, DestroyCapsule);
  if (!capsule) throw nb::python_error();
  managed.release();
  return nb::steal(capsule);
}

}  // namespace

void DefineViews(nb::module_& module) {
  module.def("numpy_bytes", NumpyBytes<uint8_t>);
  module.def("read_only_numpy_bytes", NumpyBytes<const uint8_t>);
  module.def("dlpack_capsule", DlpackCapsule);
  module.def("has_lent", Loan::Any);
  module.def("is_lent", Loan::Covers);
}

}  // namespace jax_ext
