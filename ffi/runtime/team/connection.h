// All that one rank has made from a communicator: its workspace, windows and device communicators.
#pragma once

#include "ffi/runtime/cuda/kernel_call.h"
#include "ffi/runtime/cuda/memory.h"
#include "ffi/runtime/nccl/window_space.h"
#include "ffi/runtime/nccl/windows.h"
#include "ffi/runtime/team/group.h"

namespace jax_ext {

// Thrown on every rank alike, when a group turns out to lack something that the device route needs.
struct NoDeviceApi : std::runtime_error {
  using runtime_error::runtime_error;
};

// Making things is collective. Freeing them is not, as a peer's mapping keeps the memory it needs.
class Connection {
 public:
  // Each has its own part of the workspace and its own device communicators, so calls on
  // different channels may overlap.
  enum Channel { kOwnStream, kAside, kChannels };

  // A kernel's `Team` argument.
  struct alignas(16) Metadata {
    TeamHeader header;
    std::byte device_comm[1008];
    size_t hash;  // Of the above, without what belongs to one call.
  };

  // Apart from the rest, since it can fail on one rank alone.
  static std::unique_ptr<Memory> NewWorkspace(Device& device, const Group& group,
                                              GinNeeds gin = {});

  Connection(Device& device, const Group& group, std::unique_ptr<Memory> workspace, CUstream stream,
             GinNeeds gin = {});
  ~Connection();

  bool CommunicatorLives() const;

  // What a kernel needs beyond the workspace: a device communicator, or receive buffers.
  struct Variant {
    int version = 0;  // Of the NCCL headers that it was compiled with, or 0 if it takes none.
    bool multimem = false;
    size_t receive_bytes = 0;

    auto operator<=>(const Variant&) const = default;
  };
  Metadata* FindMetadata(Variant variant, Channel channel = kOwnStream);
  static constexpr size_t kDeviceCommSpace = kChannels * WindowSpace::kGranule;
  void CreateDeviceComms(Variant variant);
  static size_t ReceiveSpace(Variant variant);
  // `memory` is shareable, and has that many bytes.
  void AddReceiveBuffers(Variant variant, std::unique_ptr<Memory> memory, CUstream stream);

  // Ends the peers' pushes that wait for this rank, as if it had made another call.
  void SpoilMailboxes(CUstream stream);

  // Lets NCCL's own kernels work on it in place. This is not collective.
  void RegisterForNccl(const Allocation& allocation);

  const WindowSpace& space() const { return space_; }
  Allocation workspace_allocation() const;
  // `largest` is the most that any rank gives, and must fit.
  Window Register(const Allocation& allocation, size_t largest);
  void Deregister(const Window& window);

 private:
  using Channels = std::array<Metadata, kChannels>;

  void AddMetadata(Variant variant, Channels channels);
  void Release(ncclWindow_t window);
  bool HasNetwork() const;
  void RequireGin(ncclDevCommRequirements& requirements) const;

  Device& device_;
  const Group& group_;
  const GinNeeds gin_;
  const size_t channel_bytes_;
  std::unique_ptr<Memory> workspace_;
  std::vector<std::unique_ptr<Memory>> receive_buffers_;  // A graph may refer to any of them.
  struct Registered {
    explicit Registered(size_t offset) : offset(offset) {}

    size_t offset;  // In the space.
    Tally tally{counters.windows};
  };
  std::map<ncclWindow_t, Registered> windows_;  // By handle.
  std::map<Variant, Channels> metadata_;
  std::vector<std::pair<Allocation, void*>> for_nccl_;  // Each with its handle.
  WindowSpace space_{SIZE_MAX};
  ncclWindow_t workspace_window_ = nullptr;
  // Where NCCL maps our workspace, and the driver's id for that mapping.
  void* witness_ = nullptr;
  uint64_t witness_id_ = 0;
};

}  // namespace jax_ext
