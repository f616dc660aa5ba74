#include "ffi/runtime/team/watchdog.h"

#include <cstdio>
#include <future>

namespace jax_ext {
namespace {

using cuda::driver;
using detail::FaultMessage;
using namespace std::chrono_literals;

constexpr auto kGrace = 5s;

}  // namespace

Watchdog::Watchdog(Device& device, FaultMessage& message, std::function<void(CUstream)> end_context)
    : device_(device),
      fault_message_(message),
      end_context_(std::move(end_context)),
      heartbeat_memory_(&device, Memory::kPinned, sizeof(Heartbeat), counters.workspace_bytes),
      side_stream_(cuda::NewUrgentStream()),
      timeout_(Timeout()) {
  heartbeat_ = new (heartbeat_memory_.data()) Heartbeat{};
  thread_ = std::jthread([this](std::stop_token stop) { Patrol(stop); });
}

Watchdog::~Watchdog() {
  thread_ = {};
  Device::Scope scope(device_);
  driver().destroy_stream(side_stream_);
}

void Watchdog::Watch(CUstream stream, unsigned call, const std::function<void()>& enqueue) {
  auto finish = [&] {
    enqueuing_ = false;
    cuda::Write(&heartbeat_->running, 0, stream);
  };
  cuda::Write(&heartbeat_->started, 1, stream);
  cuda::Write(&heartbeat_->running,
              uint64_t(call) << FaultMessage::kCallShift | FaultMessage::kLateRank, stream);
  enqueuing_ = true;
  try {
    enqueue();
  } catch (...) {
    finish();
    throw;
  }
  finish();
}

void Watchdog::Patrol(std::stop_token stop) {
  for (auto since = std::chrono::steady_clock::now(); !stop.stop_requested();) {
    std::this_thread::sleep_for(100ms);
    auto now = std::chrono::steady_clock::now();
    const uint64_t fault = std::atomic_ref(heartbeat_->running);
    if (std::atomic_ref started(heartbeat_->started); !fault || started) {
      started = 0;
      since = now;
    } else if (now - since > timeout_.load()) {
      return GiveUp(fault);
    }
  }
}

void Watchdog::GiveUp(uint64_t fault) {
  unsigned long long none = 0;  // A kernel's own reason says more.
  std::atomic_ref(fault_message_.fault).compare_exchange_strong(none, fault);
  // Its exception is dropped: the device has then failed already, and its user hears of that.
  auto ended = std::async(std::launch::async, [&] {
    Device::Scope scope(device_);
    end_context_(side_stream_);
    driver().synchronize_stream(side_stream_);
  });
  std::this_thread::sleep_for(kGrace);
  if (ended.wait_for(0s) == std::future_status::ready && !enqueuing_) return;
  std::fputs("jax_ext: the driver is stuck too; ending the process\n", stderr);
  std::_Exit(1);
}

}  // namespace jax_ext
