// References to the runtime, and the interpreter's exit.
#include <nanobind/stl/map.h>
#include <nanobind/stl/string.h>

#include <utility>

#include "ffi/bindings/bindings.h"
#include "ffi/runtime/base/cleaner.h"
#include "ffi/runtime/runtime.h"

namespace jax_ext {
namespace {

// Python objects that other threads have let go. Those threads must not wait for the GIL: its
// holder may be waiting for them, and while the interpreter ends, asking for it kills a thread.
class Garbage {
 public:
  void Add(PyObject* object) {
    std::lock_guard lock(mutex_);
    objects_.push_back(object);
    if (closed_ || scheduled_.exchange(true)) return;
    auto collect = [](void* self) {
      static_cast<Garbage*>(self)->scheduled_ = false;
      static_cast<Garbage*>(self)->Collect();
      return 0;
    };
    if (Py_AddPendingCall(collect, this) != 0) scheduled_ = false;
  }

  // With the GIL. Only the main thread runs pending calls, and it may be asleep.
  void Collect() {
    std::unique_lock lock(mutex_);
    auto objects = std::exchange(objects_, {});
    lock.unlock();
    for (PyObject* object : objects) Py_DECREF(object);
  }

  void Close() {
    std::lock_guard lock(mutex_);
    closed_ = true;
  }

 private:
  std::mutex mutex_;
  std::vector<PyObject*> objects_;
  std::atomic<bool> scheduled_;
  bool closed_ = false;
};

Garbage& garbage = *new Garbage;

Owner Hold(nb::object object) {
  garbage.Collect();
  auto release = [runtime = Runtime::Acquire()](PyObject* held) { garbage.Add(held); };
  return {std::shared_ptr<PyObject>(object.release().ptr(), release)};
}

bool WaitForCleaner(double seconds) {
  garbage.Collect();
  nb::gil_scoped_release without_gil;
  return cleaner::Wait(Seconds(seconds));
}

// What is still held is left to the operating system.
void PrepareForExit() {
  constexpr Seconds kPatience(5);
  // Later exit handlers may still use the runtime, and could not start it again.
  [[maybe_unused]] static auto* last = new Runtime::Token(Runtime::Acquire());
  garbage.Close();
  StopWatchingForFaults();
  cleaner::Wait(kPatience);
  cleaner::Stop();
  cleaner::Wait(kPatience);
}

std::map<std::string, int64_t> ReadCounters() {
  return {{"bytes_held", counters.bytes_held},
          {"bytes_in_use", counters.bytes_in_use},
          {"workspace_bytes", counters.workspace_bytes},
          {"host_bytes", counters.host_bytes},
          {"windows", counters.windows},
          {"modules", counters.modules},
          {"runtimes", counters.runtimes},
          {"registrations", counters.registrations},
          {"table_updates", counters.table_updates},
          {"device_calls", counters.device_calls},
          {"host_calls", counters.host_calls},
          {"captured_calls", counters.captured_calls},
          {"calls_aside", counters.calls_aside},
          {"staged_calls", counters.staged_calls},
          {"switch_calls", counters.switch_calls},
          {"rendezvous", counters.rendezvous}};
}

}  // namespace

void DefineLifetime(nb::module_& module) {
  nb::class_<Owner>(module, "Owner");
  module.def("hold_runtime", [] { return Owner{Runtime::Acquire()}; });
  module.def("hold", Hold);
  module.def("wait_for_cleaner", WaitForCleaner);
  module.def("counters", ReadCounters);
  nb::module_::import_("atexit").attr("register")(nb::cpp_function(PrepareForExit, WithoutGil()));
}

}  // namespace jax_ext
