// One rank's side of a group of devices that run collective kernels together.
#pragma once

#include <mutex>

#include "ffi/runtime/team/device_route.h"
#include "ffi/runtime/team/host_route.h"
#include "ffi/runtime/team/staged_route.h"

namespace jax_ext {

class Team {
 public:
  // A number that no earlier run of a program has had.
  static uint64_t NewRun();

  Team(Device& device, Group& group, const HeapIndex& heap_index)
      : device_(device), group_(group), heap_index_(heap_index) {}

  // Collective. Every run of a program initializes all its calls, in one order on all ranks,
  // before it launches any. That includes the calls that a graph replays.
  void Initialize(const KernelCall& call, Buffers buffers, Capture& capture, uint64_t run,
                  CUstream stream, const Lockstep::Rank& in_step);

  // Waits for no other rank. `stream` may be capturing, on this rank alone. If it is not the one
  // that Initialize had, it must already wait for that one's work.
  void Launch(const KernelCall& call, Buffers buffers, Capture& capture, LaunchOrder& order,
              CUstream stream);

  // Collective. Makes a window of the heap's segment around `address`, if there is one and the
  // group has windows.
  void RegisterSegment(void* address, CUstream stream);

  // For a segment that no rank's kernels use any more.
  void ForgetSegment(uint64_t tag);

  // When no program can run. False if a peer has launched a call that needs this team as it is, or
  // may do so without asking.
  bool Leave();

 private:
  bool TakesDeviceRoute(CUstream stream);
  void ChooseRoute(CUstream stream);
  // Once a call that is not wide has settled whether the group takes the device route.
  enum Route { kDevice, kSwitch, kStaged, kHost };
  Route RouteOf(const KernelCall& call) const;
  std::optional<std::string> WhyOnlyHost(const KernelCall& call) const;
  void CheckCanStage(const KernelCall& call) const;

  Device& device_;
  Group& group_;
  const HeapIndex& heap_index_;

  // Only this rank's threads take it, so holding it while we wait for other ranks is safe.
  std::mutex mutex_;
  std::optional<DeviceRoute> device_route_;
  std::optional<StagedRoute> staged_route_;
  std::optional<HostRoute> host_route_;
  CUstream stream_ = nullptr;  // Of the latest run.
};

}  // namespace jax_ext
