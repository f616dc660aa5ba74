#include "ffi/runtime/team/connection.h"

#include <algorithm>

#include "ffi/runtime/team/reach.h"
#include "ffi/runtime/team/workspace.h"

namespace jax_ext {

std::unique_ptr<Memory> Connection::NewWorkspace(Device& device, const Group& group, GinNeeds gin) {
  return group.NewShareable(
      device, kChannels * ChannelBytes(group.properties.nRanks, group.near_size(), gin));
}

Connection::Connection(Device& device, const Group& group, std::unique_ptr<Memory> workspace,
                       CUstream stream, GinNeeds gin)
    : device_(device),
      group_(group),
      gin_(gin),
      channel_bytes_(ChannelBytes(group.properties.nRanks, group.near_size(), gin)),
      workspace_(std::move(workspace)) {
  const Allocation whole = workspace_allocation();
  cuda::Zero(whole.base, whole.size, stream);
  cuda::Synchronize(stream);
  Metadata metadata{};
  TeamHeader& header = metadata.header;
  header.rank = group.properties.rank, header.size = group.properties.nRanks;
  header.first_workspace = reinterpret_cast<char*>(whole.base);
  if (group.comm) {
    Window window = Register(whole, whole.size);
    workspace_window_ = window.handle;
    witness_ = window.bases[header.rank];
    witness_id_ = cuda::BufferId(witness_);
    const auto near = std::span(window.bases).subspan(group.near_first(), group.near_size());
    if (near.size() > 1) {
      header.workspace_stride = near[1] - near[0];
      space_ = WindowSpace(header.workspace_stride);
      space_.Take(0, whole.size);
    }
    header.first_workspace =
        reinterpret_cast<char*>(uintptr_t(near[0]) - group.near_first() * header.workspace_stride);
    for (size_t at = 0; at < near.size(); ++at) {
      if (near[at] != near[0] + at * header.workspace_stride) {
        Fail("this NCCL does not map the ranks at equal distances; upgrade jax_ext");
      }
    }
  }
  for (int channel = 0; channel < kChannels && gin.is_declared(); ++channel) {
    const size_t offset = channel * channel_bytes_ + detail::BarrierBytes(group.near_size());
    const detail::GinState state{workspace_window_, offset,       gin.signals, gin.contexts,
                                 gin.rail_only,     HasNetwork(), 0,           0};
    CopyOrZero(&device, whole.base + offset, &state, sizeof state);
  }
  Channels channels{metadata, metadata};
  channels[kAside].header.first_workspace += channel_bytes_;
  AddMetadata({}, channels);
}

// Within one host only a user's kernel could want it, for NCCL's own calls.
bool Connection::HasNetwork() const {
  return gin_.is_declared() && !WhyNoGin(group_.properties, gin_.rail_only) &&
         (group_.properties.nLsaTeams > 1 || !gin_.has_links);
}

void Connection::RequireGin(ncclDevCommRequirements& requirements) const {
  const ncclCommProperties& has = group_.properties;
  const bool is_full = has.ginType && (!gin_.rail_only || group_.near_size() == 1);
  const detail::LinkLayout links(has.nRanks);
  requirements.ginConnectionType = is_full ? NCCL_GIN_CONNECTION_FULL : NCCL_GIN_CONNECTION_RAIL;
  requirements.ginContextCount = gin_.has_links ? links.contexts() : gin_.contexts;
  requirements.ginSignalCount =
      gin_.has_links ? links.signals() : gin_.signals + detail::GinLayout::kBarrierSignals;
  requirements.ginCounterCount = gin_.counters;
  requirements.barrierCount = requirements.railGinBarrierCount = gin_.barriers;
  requirements.worldGinBarrierCount = is_full ? gin_.barriers : 0;
}

Connection::~Connection() {
  Device::Scope scope(device_);
  if (!CommunicatorLives()) return;
  for (const auto& [variant, channels] : metadata_) {
    if (!variant.version) continue;
    for (const Metadata& metadata : channels) {
      nccl::api().destroy_device_comm(group_.comm,
                                      reinterpret_cast<const ncclDevComm*>(metadata.device_comm));
    }
  }
  for (const auto& [_, handle] : for_nccl_) nccl::api().deregister_buffer(group_.comm, handle);
  // The workspace's window goes last, as it is the witness.
  for (const auto& [handle, _] : windows_) {
    if (handle != workspace_window_) Release(handle);
  }
  Release(workspace_window_);
}

void Connection::Release(ncclWindow_t window) {
  if (CommunicatorLives()) nccl::api().deregister_window(group_.comm, window);
}

// XLA destroys a communicator without telling us, and NCCL then frees what was made from it. Its
// handles cannot be tested, but its mappings can: the driver never uses an id twice.
bool Connection::CommunicatorLives() const {
  return witness_id_ && cuda::BufferId(witness_) == witness_id_;
}

Connection::Metadata* Connection::FindMetadata(Variant variant, Channel channel) {
  auto found = metadata_.find(variant);
  return found == metadata_.end() ? nullptr : &found->second[channel];
}

void Connection::CreateDeviceComms(Variant variant) {
  if (FindMetadata(variant)) Fail("the ranks' kernels were built with different NCCL headers");
  Channels channels = metadata_.at({});
  for (Metadata& metadata : channels) {
    if (!group_.comm) break;
    if (auto reason = nccl::WhyOlderThan(variant.version)) Fail(*reason);
    auto requirements = nccl::DefaultRequirements(variant.version);
    requirements.lsaBarrierCount = detail::kMaxTeamBlocks;
    requirements.lsaMultimem = variant.multimem;
    if (HasNetwork()) RequireGin(requirements);
    nccl::Check(group_.comm, nccl::api().create_device_comm, group_.comm, &requirements,
                reinterpret_cast<ncclDevComm*>(metadata.device_comm));
    space_.Take(space_.FindGap(WindowSpace::kGranule).value(), WindowSpace::kGranule);
  }
  AddMetadata(variant, channels);
}

size_t Connection::ReceiveSpace(Variant variant) {
  return kChannels * (sizeof(detail::ReceiveState) + 2 * variant.receive_bytes);
}

void Connection::AddReceiveBuffers(Variant variant, std::unique_ptr<Memory> memory,
                                   CUstream stream) {
  const Allocation whole{memory->data(), ReceiveSpace(variant), 0};
  receive_buffers_.push_back(std::move(memory));
  // Registering takes every rank, so no peer writes before this has ended.
  cuda::Zero(whole.base, whole.size, stream);
  cuda::Synchronize(stream);
  const Window window = Register(whole, whole.size);
  auto* first = reinterpret_cast<char*>(group_.comm ? window.bases[0] : whole.base);
  Channels channels = metadata_.at({});
  for (int channel = 0; channel < kChannels; ++channel) {
    channels[channel].header.first_workspace = first + channel * (whole.size / kChannels);
  }
  AddMetadata(variant, channels);
}

void Connection::AddMetadata(Variant variant, Channels channels) {
  for (Metadata& metadata : channels) {
    metadata.header.call = metadata.header.timeout_ns = 0;
    metadata.header.fault_message = nullptr;
    std::string_view bytes(reinterpret_cast<char*>(&metadata), offsetof(Metadata, hash));
    metadata.hash = std::hash<std::string_view>()(bytes);
  }
  metadata_[variant] = channels;
}

// Only headers and flags change, so a call that is under way cannot give wrong numbers.
void Connection::SpoilMailboxes(CUstream stream) {
  using namespace detail;
  auto spoil = [&](auto& word) {
    cuda::Check(cuda::driver().set_bytes, CUdeviceptr(&word), 1, sizeof word, stream);
  };
  for (const auto& [variant, channels] : metadata_) {
    for (const Metadata& metadata : channels) {
      const TeamHeader& team = metadata.header;
      for (int peer = 0; variant.receive_bytes && peer < team.size; ++peer) {
        if (peer == team.rank) continue;
        char* theirs = team.first_workspace + peer * team.workspace_stride;
        for (auto& flags : reinterpret_cast<ReceiveState*>(theirs)->flags)
          spoil(flags[0][team.rank]);
      }
    }
  }
  for (const Metadata& metadata : metadata_.at({})) {
    const TeamHeader& team = metadata.header;
    for (int peer = 0; peer < team.size; ++peer) {
      auto* inboxes = reinterpret_cast<Inbox*>(team.first_workspace + peer * team.workspace_stride +
                                               kBarrierBytes + sizeof(MailboxCounters));
      for (int set = 0; set < 2 * kMailboxBlocks && peer != team.rank; ++set) {
        spoil(inboxes[set * team.size + team.rank].slots[kInboxPackets]);
      }
    }
  }
}

void Connection::RegisterForNccl(const Allocation& allocation) {
  if (std::ranges::count(for_nccl_, allocation, [](auto& entry) { return entry.first; })) return;
  // NCCL knows memory by its address, which a freed allocation may have passed on to this one.
  std::erase_if(for_nccl_, [&](const auto& entry) {
    const bool is_freed = cuda::BufferId(entry.first.base) != entry.first.id;
    if (is_freed) nccl::api().deregister_buffer(group_.comm, entry.second);
    return is_freed;
  });
  void* handle;
  nccl::Check(group_.comm, nccl::api().register_buffer, group_.comm, allocation.base,
              allocation.size, &handle);
  for_nccl_.emplace_back(allocation, handle);
}

Allocation Connection::workspace_allocation() const {
  return {workspace_->data(), kChannels * channel_bytes_, 0};
}

Window Connection::Register(const Allocation& allocation, size_t largest) {
  Window window{nullptr, std::vector<std::byte*>(group_.properties.nRanks)};
  if (!group_.comm) return window;
  const size_t offset = space_.FindGap(largest).value();
  // Without the symmetric flag, which would promise NCCL's own collectives equal offsets.
  nccl::Check(group_.comm, nccl::api().register_window, group_.comm, allocation.base,
              allocation.size, &window.handle, NCCL_WIN_DEFAULT);
  if (!window.handle) Fail<NoDeviceApi>("NCCL registers no windows; check NCCL_WIN_ENABLE");
  windows_.try_emplace(window.handle, offset);
  space_.Take(offset, largest);
  ++counters.registrations;
  // NCCL 2.32's ncclGetPeerDevicePointer gives another rank's memory where the LSA team is only a
  // part of its host's ranks.
  for (int place = 0; place < group_.near_size(); ++place) {
    void* address;
    nccl::Check(group_.comm, nccl::api().lsa_pointer, window.handle, 0, place, &address);
    window.bases[group_.near_first() + place] = static_cast<std::byte*>(address);
  }
  return window;
}

void Connection::Deregister(const Window& window) {
  if (!window.handle) return;
  Device::Scope scope(device_);
  Release(window.handle);
  space_.Give(windows_.at(window.handle).offset);
  windows_.erase(window.handle);
}

}  // namespace jax_ext
