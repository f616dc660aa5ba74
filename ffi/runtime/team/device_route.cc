#include "ffi/runtime/team/device_route.h"

#include <algorithm>
#include <utility>

#include "ffi/runtime/base/timeout.h"

namespace jax_ext {
namespace {

struct NoRoomForWindow : Refusal {
  using Refusal::Refusal;
};

Allocation AllocationOf(void* buffer) {
  CUdeviceptr base;
  size_t size;
  cuda::Check(cuda::driver().address_range, &base, &size, CUdeviceptr(buffer));
  return {reinterpret_cast<std::byte*>(base), size, cuda::BufferId(buffer)};
}

}  // namespace

DeviceRoute::DeviceRoute(Device& device, Group& group, const HeapIndex& heap_index, CUstream stream)
    : device_(device),
      group_(group),
      heap_index_(heap_index),
      rank_(group.properties.rank),
      size_(group.properties.nRanks),
      launcher_(device, group),
      stream_(stream) {}

void DeviceRoute::Connect(std::unique_ptr<Memory> workspace) {
  xla_windows_.emplace(size_, WindowBackend());
  connection_.emplace(device_, group_, std::move(workspace), stream_);
  agreed_.clear();
}

void DeviceRoute::Reconnect() {
  DropWindows();
  xla_windows_.reset();
  connection_.reset();
  std::unique_ptr<Memory> workspace;
  try {
    workspace = Connection::NewWorkspace(device_, group_);
  } catch (const OutOfMemory&) {  // The others must hear of it before they wait inside NCCL.
  }
  if (std::ranges::any_of(Rendezvous(workspace ? kNothing : kConnection), &Message::need)) {
    Fail<Refusal>("out of memory: a rank has no room for its workspace; ", kHowToLeaveRoom);
  }
  Connect(std::move(workspace));
}

void DeviceRoute::DropWindows() {
  cuda::Synchronize(stream_);
  if (xla_windows_) xla_windows_->Clear();
  while (!heap_windows_.empty()) ForgetSegment(heap_windows_.begin()->first);
}

// Each rank's NCCL places a new window in its own first gap, and multimem needs those to agree. So
// all drop the segments that one has freed. No call of this run can use those.
void DeviceRoute::AgreeOnHeapWindows() {
  constexpr uint64_t kEnd = UINT64_MAX;
  cuda::Synchronize(stream_);
  for (uint64_t least = 0; least != kEnd;) {
    auto next = heap_windows_.upper_bound(least);
    auto tags = Gather(next == heap_windows_.end() ? kEnd : next->first);
    least = std::ranges::min(tags);
    if (std::ranges::max(tags) != least) ForgetSegment(least);
  }
}

// If the windows' space is full, starts again with only those that this run needs.
void DeviceRoute::WithRoom(auto body) try { body(); } catch (const NoRoomForWindow&) {
  const KernelCall* const current = call_;
  DropWindows();
  ++pass_;
  for (const auto& [call, buffers] : shared_in_run_) {
    Select(call);
    ShareBuffers(*call, buffers);
  }
  Select(current);
  body();
}

void DeviceRoute::CheckRoom(size_t bytes) {
  if (connection_->space().FindGap(bytes)) return;
  Fail<NoRoomForWindow>("the program's shared buffers lie in allocations that do not fit NCCL's ",
                        connection_->space().capacity(),
                        " bytes for windows, where each takes the largest rank's ",
                        "size; set NCCL_WIN_STRIDE to more bytes than that");
}

Window DeviceRoute::Register(const Allocation& allocation) {
  const Allocation given = allocation.size ? allocation : connection_->workspace_allocation();
  const size_t largest = std::ranges::max(Gather(given.size));
  CheckRoom(largest);
  return connection_->Register(given, largest);
}

void DeviceRoute::CreateDeviceComm() {
  CheckRoom(Connection::kDeviceCommSpace);
  try {
    connection_->CreateDeviceComms(variant_);
  } catch (const std::exception& error) {
    if (!variant_.multimem) throw;
    const auto reason = Concat("NCCL could not set up multimem; set NCCL_NVLS_ENABLE=0 to go ",
                               "without it. ", error.what());
    // A rank that NCCL has not refused is still waiting inside it.
    constexpr Seconds kPatience(10);
    const Message refused{fingerprint_, kVariant, {}, 0};
    try {
      auto messages = group_.exchange->AllGather(refused, kPatience);
      if (std::ranges::count(messages, kVariant, &Message::need) != size_) throw error;
    } catch (...) {
      Fail(reason);
    }
    Fail<Refusal>(reason);
  }
}

void DeviceRoute::CreateReceiveBuffers() {
  const size_t bytes = Connection::ReceiveSpace(variant_);
  CheckRoom(bytes);
  std::unique_ptr<Memory> memory;
  try {
    memory = group_.NewShareable(device_, bytes);
  } catch (const OutOfMemory&) {  // The others must hear of it before they wait inside NCCL.
  }
  if (std::ranges::max(Gather(!memory))) {
    Fail<Refusal>("out of memory: a rank has no room for ", bytes, " bytes of receive buffers; ",
                  kHowToLeaveRoom);
  }
  connection_->AddReceiveBuffers(variant_, std::move(memory), stream_);
}

void DeviceRoute::Select(const KernelCall* call) {
  call_ = call;
  fingerprint_ = call ? call->collective->fingerprint : 0;
  variant_.version = call ? call->collective->nccl_version : 0;
  variant_.receive_bytes = call ? call->collective->receive_bytes : 0;
  // NCCL may refuse it, so only a kernel that uses it asks.
  variant_.multimem =
      variant_.version && group_.properties.multimemSupport && call->collective->uses_multimem;
}

DeviceRoute::Need DeviceRoute::FindNeed(const Capture& capture) {
  if (!connection_) return kConnection;
  const auto* metadata = connection_->FindMetadata(variant_);
  if (!metadata) return kVariant;
  return capture.IsStale(this, metadata->hash) ? kNewProgram : kNothing;
}

// Has a rendezvous, sets up with the other ranks whatever any of them lacks, and calls `then`.
// A call that the ranks have agreed on before needs none of that, unless it shares buffers, which
// XLA may place anew in every run.
void DeviceRoute::Join(const Capture& capture, uint64_t run, CUstream stream, auto then) try {
  if (std::exchange(run_, run) != run) {
    ++pass_;
    shared_in_run_.clear();
    // A channel's kernels share its workspace, so only one stream's order may apply.
    if (std::exchange(stream_, stream) != stream) cuda::Check(cuda::driver().synchronize_context);
    if (xla_windows_) xla_windows_->Trim();
  }
  // Before anything that waits inside NCCL, where a missing rank would hold us for ever.
  const Need mine = FindNeed(capture);
  const bool is_agreed = mine == kNothing && agreed_.contains(fingerprint_);
  // A program's first run loads its kernels, which can wait for a peer's that is already spinning.
  if (is_agreed && capture.has_run && group_.exchange->Skip()) return;
  auto first = group_.exchange->TryAllGather(NewMessage(mine), Timeout());
  if (!first && is_agreed) return group_.exchange->Return();
  if (!first) FailOutOfStep(mine);
  auto messages = *first;
  // The cleaner may have freed a segment since the last call, but cannot until this one ends.
  if (std::ranges::count(std::span(messages).first(size_), heap_windows_hash_,
                         &Message::heap_windows) != size_) {
    AgreeOnHeapWindows();
  }
  for (Need need; (need = std::ranges::max(messages, {}, &Message::need).need);
       messages = Rendezvous(FindNeed(capture))) {
    if (need == kConnection) Reconnect();
    if (need == kVariant) {
      WithRoom([&] { variant_.receive_bytes ? CreateReceiveBuffers() : CreateDeviceComm(); });
    }
    if (need == kNewProgram) Fail<Refusal>(Capture::kStale);
  }
  group_.exchange->Return();
  WithRoom(then);
  if (call_ && !call_->collective->shares_buffers) agreed_.insert(fingerprint_);
} catch (const Refusal&) {
  throw;
} catch (...) {
  group_.exchange->Abandon();
  throw;
}

// A peer has gone ahead, and its kernel would wait for this rank's until the timeout.
void DeviceRoute::FailOutOfStep(Need need) {
  if (connection_) connection_->SpoilMailboxes(stream_);
  if (need == kNewProgram) Fail(Capture::kStaleBehindPeer);
  group_.exchange->FailOtherCall();
}

void DeviceRoute::Initialize(const KernelCall& call, Buffers buffers, const Capture& capture,
                             uint64_t run, CUstream stream) {
  Select(&call);
  launcher_.Remember(call);
  Join(capture, run, stream, [&] {
    if (call.collective->uses_peer_atomics) {
      group_.CheckPeerAtomics(device_, [&](uint64_t word) { return Gather(word); });
    }
    if (!call.collective->shares_buffers) return;
    ShareBuffers(call, buffers);
    shared_in_run_.emplace_back(&call, std::vector(buffers.begin(), buffers.end()));
  });
}

void DeviceRoute::RegisterForNccl(Buffers buffers) {
  for (void* buffer : buffers) connection_->RegisterForNccl(AllocationOf(buffer));
}

void DeviceRoute::RegisterSegment(void* address, uint64_t run, CUstream stream) {
  Select(nullptr);
  Join({}, run, stream, [&] {
    if (heap_index_.Find(address)) ShareFromHeap(address);
  });
}

void DeviceRoute::ForgetSegment(uint64_t tag) {
  if (auto entry = heap_windows_.extract(tag)) {
    heap_windows_hash_ ^= tag;
    connection_->Deregister(entry.mapped());
  }
}

void DeviceRoute::ShareBuffers(const KernelCall& call, Buffers buffers) {
  launcher_.Publish(call, buffers, variant_.multimem, pass_, stream_, [&](size_t buffer) {
    auto is_in = [&](const auto& list) { return std::ranges::count(list, int64_t(buffer)) > 0; };
    const SharedLayout layout = Share(buffers[buffer], is_in(call.collective->symmetric));
    if (is_in(call.collective->needs_multimem) && !layout.multimem) RefuseMultimem();
    return std::vector{layout};
  });
}

void DeviceRoute::RefuseMultimem() const {
  if (variant_.multimem) {
    Fail<Refusal>("a buffer is Shared with multimem=True, but XLA has put it at different places ",
                  "on the ranks; pass an array of jax_ext.symmetric, with symmetric=True");
  }
  Fail<Refusal>(
      "a buffer is Shared with multimem=True, but this group has no multimem. That takes ",
      "two or more GPUs on an NVSwitch, without NCCL_NVLS_ENABLE=0. To run here, leave ",
      "the option out, and use on(rank) where multimem() is null");
}

SharedLayout DeviceRoute::Share(void* buffer, bool symmetric) {
  SharedLayout layout = symmetric ? ShareFromHeap(buffer) : ShareFromXla(buffer);
  // A window maps our own memory a second time. Keep to the address that XLA's kernels use.
  layout.addresses[rank_] = buffer;
  if (variant_.multimem && IsSymmetric(layout, size_)) {
    nccl::Check(group_.comm, nccl::api().multimem_pointer, ncclWindow_t(layout.windows[0]),
                layout.offsets[0], &layout.multimem);
  }
  return layout;
}

SharedLayout DeviceRoute::ShareFromXla(void* buffer) {
  if (!group_.comm) return {};
  return xla_windows_->Share(AllocationOf(buffer), buffer);
}

SharedLayout DeviceRoute::ShareFromHeap(void* buffer) {
  const Allocation segment = heap_index_.Find(buffer).value_or(Allocation{});
  const uint64_t offset = uintptr_t(buffer) - uintptr_t(segment.base);
  auto messages = Rendezvous(heap_windows_.contains(segment.id) ? kNothing : kWindow,
                             {int64_t(segment.id), offset});
  for (int peer = 0; peer < size_; ++peer) {
    if (messages[peer].place.window) continue;
    Fail<Refusal>("an operand that must be a symmetric array is not in the symmetric heap on rank ",
                  peer, kHowToStaySymmetric);
  }
  for (int peer = 0; peer < size_; ++peer) {
    if (messages[peer].place == messages[rank_].place) continue;
    Fail<Refusal>("the ranks passed shards of different symmetric arrays; all must pass the same");
  }
  if (!group_.comm) return {};
  if (std::ranges::any_of(messages, &Message::need)) {
    ForgetSegment(segment.id);
    heap_windows_.emplace(segment.id, Register(segment));
    heap_windows_hash_ ^= segment.id;
  }
  SharedLayout layout{};
  for (int peer = 0; peer < size_; ++peer) {
    SetPlace(layout, peer, heap_windows_.at(segment.id), offset);
  }
  return layout;
}

std::array<DeviceRoute::Message, kMaxRanks> DeviceRoute::Rendezvous(Need need,
                                                                    WindowTable::Place place) {
  return group_.exchange->AllGather(NewMessage(need, place), Timeout());
}

std::vector<uint64_t> DeviceRoute::Gather(uint64_t word) {
  const auto messages = Rendezvous(kNothing, {0, word});
  std::vector<uint64_t> words;
  for (const Message& message : std::span(messages).first(size_))
    words.push_back(message.place.offset);
  return words;
}

void DeviceRoute::Launch(const KernelCall& call, Buffers buffers, Capture* capture,
                         Connection::Channel channel, CUstream stream) try {
  Select(&call);
  auto* metadata = connection_ ? connection_->FindMetadata(variant_, channel) : nullptr;
  if (!metadata) Fail("it was launched without being initialized");
  if (capture) capture->Set(this, metadata->hash);
  launcher_.Launch(call, buffers, variant_.multimem, *metadata, stream);
} catch (...) {
  group_.exchange->Abandon();
  throw;
}

WindowTable::Backend DeviceRoute::WindowBackend() {
  return {
      .all_gather =
          [this](WindowTable::Place mine) {
            WindowTable::Places places;
            std::ranges::transform(Rendezvous(kNothing, mine), places.begin(), &Message::place);
            return places;
          },
      .register_window = [this](const Allocation& given) { return Register(given); },
      .deregister_window =
          [this](const Window& window) {
            cuda::Synchronize(stream_);
            connection_->Deregister(window);
          },
  };
}

}  // namespace jax_ext
