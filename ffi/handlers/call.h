// What the handlers of kernels share: the call's state in XLA, and its buffers.
#pragma once

#include <exception>

#include "ffi/runtime/call_site.h"
#include "xla/ffi/api/ffi.h"

namespace jax_ext {

namespace ffi = xla::ffi;

class XlaAttributes final : public Attributes {
 public:
  explicit XlaAttributes(ffi::Dictionary dictionary) : dictionary_(dictionary) {}

  bool Has(std::string_view name) const override { return dictionary_.contains(name); }
  int64_t Integer(std::string_view name) const override { return Get<int64_t>(name); }
  std::string_view Text(std::string_view name) const override {
    return Get<std::string_view>(name);
  }
  std::span<const int64_t> Words(std::string_view name) const override {
    auto words = Get<ffi::Span<const int64_t>>(name);
    return {words.begin(), words.size()};
  }

 private:
  template <typename T>
  T Get(std::string_view name) const {
    auto value = dictionary_.get<T>(name);
    if (value.has_error()) Fail("attribute '", name, "': ", value.error().message());
    return *value;
  }

  ffi::Dictionary dictionary_;
};

// XLA keeps one for each call of an executable, until that is dropped and its last run has ended.
// Each back end numbers types by itself, so each has its own.
template <typename BackEnd>
struct State : CallSite {
  using CallSite::CallSite;
  static inline ffi::TypeId id{};
  static inline ffi::TypeInfo info = ffi::MakeTypeInfo<State>();
};
using GpuState = State<struct Gpu>;

// The operands, then the results.
std::vector<void*> Addresses(ffi::RemainingArgs operands, ffi::RemainingRets results);

struct Call {
  std::vector<void*> Addresses() const;

  CallSite& site;
  ffi::RemainingArgs operands;
  ffi::RemainingRets results;
};

// An XLA error that names the kernel.
ffi::Error KernelError(ffi::Dictionary attributes, const std::exception& error);

template <typename State>
ffi::ErrorOr<std::unique_ptr<State>> Instantiate(ffi::RemainingArgs, ffi::RemainingRets,
                                                 ffi::Dictionary attributes) try {
  return std::make_unique<State>(Runtime::Acquire(), XlaAttributes(attributes));
} catch (const std::exception& error) {
  return ffi::Unexpected(KernelError(attributes, error));
}

// Makes an FFI handler of `Stage(const Call&, contexts...)`.
template <auto Stage, typename... Contexts>
ffi::Error Handle(ffi::RemainingArgs operands, ffi::RemainingRets results,
                  ffi::Dictionary attributes, CallSite* site, Contexts... contexts) try {
  Stage(Call{*site, operands, results}, contexts...);
  return ffi::Error::Success();
} catch (const std::exception& error) {
  return KernelError(attributes, error);
}

template <ffi::ExecutionStage kStage = ffi::ExecutionStage::kInstantiate>
auto BindArguments() {
  return ffi::Ffi::Bind<kStage>().RemainingArgs().RemainingRets().Attrs();
}

template <ffi::ExecutionStage kStage, typename State = GpuState>
auto BindCall() {
  return BindArguments<kStage>().template Ctx<ffi::State<State>>();
}

}  // namespace jax_ext
