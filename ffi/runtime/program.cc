#include "ffi/runtime/program.h"

namespace jax_ext {

Program::~Program() {
  Device::Scope scope(device_);
  aside_.reset();
}

void Program::Append(const StoredAttributes& attributes, std::vector<void*> buffers,
                     bool is_started) {
  auto site = std::make_unique<CallSite>(runtime_, attributes);
  site->kernel.CheckCount(buffers);
  site->kernel.Load(device_);
  if (is_started && !aside_) {
    Device::Scope scope(device_);
    thread_local std::weak_ptr<Aside> of_thread;
    if (!(aside_ = of_thread.lock())) of_thread = aside_ = std::make_shared<Aside>();
  }
  steps_.emplace_back(std::move(site), std::move(buffers), is_started);
}

void Program::Initialize(CUstream stream) {
  Device::Scope scope(device_);
  uint64_t run = Team::NewRun();
  Team& team = runtime_->GetTeam(device_, comm_);
  for (const auto& [site, buffers, _] : steps_) {
    if (!site->kernel.collective) continue;
    site->Initialize(team, device_, buffers, run, stream);
  }
}

void Program::Execute(CUstream stream) {
  Device::Scope scope(device_);
  Team& team = runtime_->GetTeam(device_, comm_);
  LaunchOrder& order = aside_ ? aside_->order : device_.launch_order();
  for (const auto& [site, buffers, is_started] : steps_) {
    auto launch = [&](CUstream on) {
      if (!site->kernel.collective) return site->kernel.Launch(device_, buffers, on, nullptr);
      team.Launch(site->kernel, buffers, site->CaptureOn(device_), order, on);
    };
    is_started ? aside_->stream.Start(stream, buffers, launch) : launch(stream);
  }
  for (const auto& [_, buffers, is_started] : steps_) {
    if (is_started) aside_->stream.Await(stream, buffers);
  }
}

}  // namespace jax_ext
