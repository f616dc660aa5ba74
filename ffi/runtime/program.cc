#include "ffi/runtime/program.h"

namespace jax_ext {

void Program::Append(const StoredAttributes& attributes, std::vector<void*> buffers) {
  auto site = std::make_unique<CallSite>(runtime_, attributes);
  site->kernel.CheckCount(buffers);
  site->kernel.Load(device_);
  steps_.emplace_back(std::move(site), std::move(buffers));
}

void Program::Initialize(CUstream stream) {
  Device::Scope scope(device_);
  uint64_t run = Team::NewRun();
  Team& team = runtime_->GetTeam(device_, comm_);
  for (const auto& [site, buffers] : steps_) {
    if (!site->kernel.collective) continue;
    team.Initialize(site->kernel, buffers, site->CaptureOn(device_), run, stream);
  }
}

void Program::Execute(CUstream stream) {
  Device::Scope scope(device_);
  Team& team = runtime_->GetTeam(device_, comm_);
  for (const auto& [site, buffers] : steps_) {
    if (site->kernel.collective) {
      team.Launch(site->kernel, buffers, site->CaptureOn(device_), stream);
    } else {
      site->kernel.Launch(device_, buffers, stream, nullptr);
    }
  }
}

}  // namespace jax_ext
