// One rank's calls, run in XLA's stages but without XLA. Tests and benchmarks use it to run
// ranks side by side, each at its own pace.
#pragma once

#include "ffi/runtime/call_site.h"

namespace jax_ext {

struct StoredAttributes final : Attributes {
  bool Has(std::string_view name) const override { return values.contains(name); }
  int64_t Integer(std::string_view name) const override { return Get<int64_t>(name); }
  std::string_view Text(std::string_view name) const override { return Get<std::string>(name); }
  std::span<const int64_t> Words(std::string_view name) const override {
    return Get<std::vector<int64_t>>(name);
  }

  template <typename T>
  const T& Get(std::string_view name) const {
    if (!Has(name)) Fail("attribute '", name, "' is missing");
    return std::get<T>(values.find(name)->second);
  }

  std::map<std::string, std::variant<int64_t, std::string, std::vector<int64_t>>, std::less<>>
      values;
};

class Program {
 public:
  // As XLA does with its programs, keep this until its launches have ended.
  Program(Runtime::Token runtime, int ordinal, ncclComm_t comm)
      : runtime_(std::move(runtime)), device_(runtime_->GetDevice(ordinal)), comm_(comm) {}
  Program(const Program&) = delete;
  ~Program();

  // Also loads the kernel. A call that `is_started` is awaited at the end of the run.
  void Append(const StoredAttributes& attributes, std::vector<void*> buffers,
              bool is_started = false);
  void Initialize(CUstream stream);
  void Execute(CUstream stream);

 private:
  // Ranks that are threads may share a Device, so each thread has these for itself.
  struct Aside {
    SideStream stream;
    LaunchOrder order;
  };

  Runtime::Token runtime_;
  Device& device_;
  ncclComm_t comm_;
  std::shared_ptr<Aside> aside_;
  std::vector<std::tuple<std::unique_ptr<CallSite>, std::vector<void*>, bool>> steps_;
};

}  // namespace jax_ext
