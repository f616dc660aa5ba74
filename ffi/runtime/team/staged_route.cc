#include "ffi/runtime/team/staged_route.h"

#include <algorithm>
#include <utility>

namespace jax_ext {
namespace {

// A kernel's own timeout names the late rank, so it comes first.
constexpr Seconds kSlack(3);
constexpr size_t kStagedAlignment = 1024;

size_t StagedBytes(const KernelCall& call) {
  size_t bytes = 0;
  for (const auto& staged : call.collective->staged)
    bytes += RoundUp(staged.bytes, kStagedAlignment);
  return bytes;
}

// NCCL's own waits have no timeout, and a user's kernel may call them.
bool IsWatched(const KernelCall& call) {
  return call.collective->gin.is_declared() && !call.collective->gin.has_links;
}

Connection::Variant VariantOf(const KernelCall& call) {
  return {call.collective->nccl_version, false, call.collective->receive_bytes};
}

}  // namespace

StagedRoute::StagedRoute(Device& device, Group& group, const HeapIndex& heap_index)
    : device_(device), group_(group), heap_index_(heap_index), launcher_(device, group) {
  if (group.comm) exchange_.emplace(device, group.comm, kSlack);
}

bool StagedRoute::RunsAlone(const KernelCall& call) {
  return IsWatched(call) || !call.collective->staged.empty();
}

bool StagedRoute::IsConnected() const {
  Device::Scope scope(device_);
  return first_connection_ && first_connection_->CommunicatorLives();
}

void StagedRoute::Initialize(const KernelCall& call, Buffers buffers, const Capture& capture,
                             uint64_t run, CUstream stream, const Lockstep::Rank& in_step) try {
  if (failure_) std::rethrow_exception(failure_);
  if (std::exchange(run_, run) != run) compared_.clear();
  stream_ = stream, in_step_ = &in_step;
  launcher_.Remember(call);
  if (exchange_) exchange_->Initialize(call, stream);
  if (!agreed_.contains(call.collective->fingerprint) ||
      !connections_.at(call.collective->gin).FindMetadata(VariantOf(call))) {
    SetUp(call);
  }
  if (capture.IsStale(this, MetadataOf(call, Connection::kOwnStream).hash)) {
    Fail<Refusal>(Capture::kStale);
  }
  if (!call.collective->shares_buffers) return;
  const std::vector<void*> staged = Staged(call, buffers);
  launcher_.Publish(call, staged, false, run, stream, [&](size_t buffer) {
    if (std::ranges::count(call.collective->symmetric, int64_t(buffer))) {
      return ShareFromHeap(call, buffers[buffer]);
    }
    const Arena& arena = *FindArena(call);
    return Pages(arena.window, static_cast<std::byte*>(staged[buffer]) - arena.memory->data(),
                 staged[buffer]);
  });
} catch (const Refusal&) {
  throw;
} catch (...) {
  failure_ = std::current_exception();
  throw;
}

void StagedRoute::SetUp(const KernelCall& call) {
  const auto& collective = *call.collective;
  // Allocating can fail on one rank alone. The others must hear of it before they wait inside NCCL.
  const bool needs_workspace = !connections_.contains(collective.gin);
  const bool needs_arena = !collective.staged.empty() && !FindArena(call);
  // Doubling keeps all the arenas within a few times the largest call's bytes.
  const size_t arena_bytes = std::max(RoundUp(StagedBytes(call), WindowSpace::kGranule),
                                      arenas_.empty() ? 0 : 2 * arenas_.back().size);
  const Connection::Variant variant = VariantOf(call);
  const bool needs_variant =
      needs_workspace || !connections_.at(collective.gin).FindMetadata(variant);
  std::unique_ptr<Memory> workspace, arena, received;
  bool is_full = false;
  try {
    if (needs_workspace) workspace = Connection::NewWorkspace(device_, group_, collective.gin);
    if (needs_arena) arena = group_.NewShareable(device_, arena_bytes);
    if (needs_variant && variant.receive_bytes) {
      received = group_.NewShareable(device_, Connection::ReceiveSpace(variant));
    }
  } catch (const OutOfMemory&) {
    is_full = true;
  }
  if (Meet(call, collective.fingerprint, is_full)) {
    Fail<Refusal>("out of memory: a rank has no room for its workspace, or for the ",
                  needs_arena * arena_bytes, " bytes in which shared buffers are staged; ",
                  kHowToLeaveRoom);
  }
  if (collective.uses_peer_atomics) {
    group_.CheckPeerAtomics(device_, [&](uint64_t word) { return Gather(call, word); });
  }
  Connection& connection = connections_
                               .try_emplace(collective.gin, device_, group_, std::move(workspace),
                                            stream_, collective.gin)
                               .first->second;
  if (!first_connection_) first_connection_ = &connection;
  if (received) connection.AddReceiveBuffers(variant, std::move(received), stream_);
  if (!connection.FindMetadata(variant)) connection.CreateDeviceComms(variant);
  if (needs_arena) {
    Arena& added = arenas_.emplace_back(std::move(arena), arena_bytes);
    added.window = first_connection_->Register({added.memory->data(), arena_bytes, 0}, arena_bytes);
  }
  agreed_.insert(collective.fingerprint);
}

std::vector<uint64_t> StagedRoute::Gather(const KernelCall& call, uint64_t word) {
  return exchange_ ? exchange_->Gather(call, word, stream_, *in_step_) : std::vector{word};
}

bool StagedRoute::Meet(const KernelCall& call, uint64_t word, bool has_problem) {
  const auto words = Gather(call, word << 1 | has_problem);
  for (size_t peer = 0; peer < words.size(); ++peer) {
    if ((words[peer] ^ word << 1) <= 1) continue;
    Fail("rank ", peer, " of the group is in a different collective, or one of another shape or ",
         "on another symmetric array; all ranks must make the same calls in the same order");
  }
  return std::ranges::any_of(words, [](uint64_t word) { return word & 1; });
}

const StagedRoute::Arena* StagedRoute::FindArena(const KernelCall& call) const {
  auto found = std::ranges::lower_bound(arenas_, StagedBytes(call), {}, &Arena::size);
  return found == arenas_.end() ? nullptr : &*found;
}

std::vector<void*> StagedRoute::Staged(const KernelCall& call, Buffers buffers) const {
  std::vector<void*> moved(buffers.begin(), buffers.end());
  std::byte* next = call.collective->staged.empty() ? nullptr : FindArena(call)->memory->data();
  for (const auto& staged : call.collective->staged) {
    moved[staged.buffer] = std::exchange(next, next + RoundUp(staged.bytes, kStagedAlignment));
  }
  return moved;
}

std::vector<SharedLayout> StagedRoute::ShareFromHeap(const KernelCall& call, void* buffer) {
  const auto segment = heap_index_.Find(buffer);
  const size_t offset = segment ? static_cast<std::byte*>(buffer) - segment->base : 0;
  const uint64_t place = segment ? segment->id * 0x9e3779b97f4a7c15 + offset : 0;
  if (!segment || !heap_windows_.contains(segment->id)) {
    if (Meet(call, place, !segment)) {
      Fail<Refusal>("an operand that must be a symmetric array is not in the symmetric heap",
                    kHowToStaySymmetric);
    }
    heap_windows_.emplace(segment->id, first_connection_->Register(*segment, segment->size));
  } else if (exchange_ && !compared_.contains(place)) {  // The host need not wait for this.
    in_step_->Together([&] {
      exchange_->Watch(call, stream_, [&] { exchange_->Compare(call, place << 1, stream_); });
    });
  }
  compared_.insert(place);
  return Pages(heap_windows_.at(segment->id), offset, buffer);
}

std::vector<SharedLayout> StagedRoute::Pages(const Window& window, size_t offset, void* own) const {
  const auto& [rank, size] = std::pair(group_.properties.rank, group_.properties.nRanks);
  std::vector<SharedLayout> pages(detail::Pages(size));
  for (int peer = 0; peer < size; ++peer) SetPlace(pages[peer / kMaxRanks], peer, window, offset);
  pages[rank / kMaxRanks].addresses[rank % kMaxRanks] = own;
  return pages;
}

Connection::Metadata& StagedRoute::MetadataOf(const KernelCall& call, Connection::Channel channel) {
  auto found = connections_.find(call.collective->gin);
  if (found == connections_.end()) Fail("it was launched without being initialized");
  return *found->second.FindMetadata(VariantOf(call), channel);
}

void StagedRoute::Launch(const KernelCall& call, Buffers buffers, Capture* capture,
                         Connection::Channel channel, CUstream stream) {
  // One that runs alone keeps to one channel, so that its signals are the same on any stream.
  auto& metadata = MetadataOf(call, RunsAlone(call) ? Connection::kOwnStream : channel);
  if (capture) capture->Set(this, metadata.hash);
  const std::vector<void*> moved = Staged(call, buffers);
  auto copy = [&](void* to, void* from, size_t bytes) {
    cuda::Check(cuda::driver().copy, CUdeviceptr(to), CUdeviceptr(from), bytes, stream);
  };
  for (auto [at, bytes, is_read, is_written] : call.collective->staged) {
    if (is_read) copy(moved[at], buffers[at], bytes);
  }
  auto launch = [&] { launcher_.Launch(call, moved, false, metadata, stream); };
  exchange_&& IsWatched(call) ? exchange_->Watch(call, stream, launch) : launch();
  for (auto [at, bytes, is_read, is_written] : call.collective->staged) {
    if (is_written) copy(buffers[at], moved[at], bytes);
  }
  ++counters.staged_calls;
}

void StagedRoute::ForgetSegment(uint64_t tag) {
  if (auto entry = heap_windows_.extract(tag)) first_connection_->Deregister(entry.mapped());
}

}  // namespace jax_ext
