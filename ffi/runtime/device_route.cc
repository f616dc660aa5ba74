#include "ffi/runtime/device_route.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "ffi/runtime/timeout.h"

namespace jax_ext {
namespace {

using cuda::driver;

// Thrown on every rank alike, so the group can go on.
struct Refusal : std::runtime_error {
  using runtime_error::runtime_error;
};

}  // namespace

DeviceRoute::DeviceRoute(Device& device, Group& group, const HeapIndex& heap_index,
                         cuda::Stream stream)
    : device_(device),
      group_(group),
      heap_index_(heap_index),
      rank_(group.properties.rank),
      size_(group.properties.ranks),
      faults_(device),
      tables_(TableBackend()),
      stream_(stream) {}

void DeviceRoute::Connect(std::unique_ptr<Memory> workspace) {
  xla_windows_.emplace(size_, WindowBackend());
  connection_.emplace(device_, group_, std::move(workspace), stream_);
}

void DeviceRoute::Reconnect() {
  DropHeapWindows();
  xla_windows_.reset();
  connection_.reset();
  std::unique_ptr<Memory> workspace;
  try {
    workspace = Connection::NewWorkspace(device_, group_);
  } catch (const OutOfMemory&) {  // The others must hear of it before they wait inside NCCL.
  }
  if (std::ranges::any_of(Meet(workspace ? kNothing : kConnection), &Note::need)) {
    Fail<Refusal>("out of memory: a rank has no room for its workspace; ", kHowToLeaveRoom);
  }
  Connect(std::move(workspace));
}

void DeviceRoute::DropHeapWindows() {
  cuda::Check(driver().synchronize_stream, stream_);
  while (!heap_windows_.empty()) ForgetSegment(heap_windows_.begin()->first);
}

void DeviceRoute::Select(uint64_t fingerprint, int nccl_version) {
  fingerprint_ = fingerprint;
  nccl_version_ = nccl_version;
  // The built-ins use no multimem, so they need not risk NCCL's setting it up.
  with_multimem_ = group_.properties.multimem && nccl_version;
}

DeviceRoute::Need DeviceRoute::FindNeed(const Capture& capture) {
  if (!connection_) return kConnection;
  const auto* metadata = connection_->FindMetadata(nccl_version_);
  if (!metadata) return kDeviceComm;
  return capture.IsStale({this, metadata->hash}) ? kNewProgram : kNothing;
}

// Meets the other ranks, sets up with them whatever any of them lacks, and calls `then`.
void DeviceRoute::Join(const Capture& capture, uint64_t run, cuda::Stream stream, auto then) try {
  const bool begins_run = std::exchange(run_, run) != run;
  if (begins_run) {
    // A team's kernels share its workspace and tables, so only one stream's order may apply.
    if (std::exchange(stream_, stream) != stream) cuda::Check(driver().synchronize_context);
    if (xla_windows_) xla_windows_->Trim();
  }
  // Before anything that waits inside NCCL, where a missing rank would hold us for ever.
  auto notes = Meet(FindNeed(capture));
  // Each rank's NCCL places a new window in its own first gap, and multimem needs those to agree.
  if (begins_run && std::ranges::count(std::span(notes).first(size_), heap_windows_hash_,
                                       &Note::heap_windows) != size_) {
    DropHeapWindows();
  }
  for (Need need; (need = std::ranges::max(notes, {}, &Note::need).need);
       notes = Meet(FindNeed(capture))) {
    if (need == kConnection) Reconnect();
    if (need == kDeviceComm) connection_->CreateDeviceComm(nccl_version_);
    if (need == kNewProgram) Fail<Refusal>(Capture::kStale);
  }
  then();
} catch (const Refusal&) {
  throw;
} catch (...) {
  group_.exchange->Abandon();
  throw;
}

void DeviceRoute::Initialize(const KernelCall& call, Buffers buffers, const Capture& capture,
                             uint64_t run, cuda::Stream stream) {
  // This fails on all ranks alike, so the group can go on.
  device_.CheckAllBlocksResident(call.Load(device_), call.shape);
  Select(call.collective->fingerprint, call.collective->nccl_version);
  faults_.Remember(fingerprint_, call.name);
  Join(capture, run, stream, [&] { ShareBuffers(call, buffers); });
}

void DeviceRoute::RegisterSegment(void* address, uint64_t run, cuda::Stream stream) {
  Select(0, 0);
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
  auto share = [&](size_t buffer) {
    return Share(buffers[buffer], std::ranges::count(call.collective->symmetric, int64_t(buffer)));
  };
  for (const Parameter& parameter : call.parameters) {
    if (auto* shared = std::get_if<SharedParameter>(&parameter)) {
      using Words = std::array<uint64_t, sizeof(SharedLayout) / 8>;
      Publish({buffers[shared->buffer], {}, with_multimem_},
              std::bit_cast<Words>(share(shared->buffer)));
    } else if (auto* shared = std::get_if<SharedTensorMapParameter>(&parameter)) {
      constexpr size_t kMapWords = kTensorMapBytes / 8;
      const TensorMapParameter& map = shared->map;
      SharedLayout layout = share(map.buffer);
      alignas(64) uint64_t maps[kMaxRanks * kMapWords]{};
      for (int peer = 0; peer < size_; ++peer) {
        EncodeWithDriver(map.fields, TensorAddress(map, layout.addresses[peer]),
                         &maps[peer * kMapWords]);
      }
      Publish({TensorAddress(map, buffers[map.buffer]), map.fields, with_multimem_},
              std::span(maps).first(size_ * kMapWords));
    }
  }
}

SharedLayout DeviceRoute::Share(void* buffer, bool symmetric) {
  SharedLayout layout = symmetric ? ShareFromHeap(buffer) : ShareFromXla(buffer);
  // A window maps our own memory a second time. Keep to the address that XLA's kernels use.
  layout.addresses[rank_] = buffer;
  if (with_multimem_ && IsSymmetric(layout, size_)) {
    nccl::Check(group_.comm, nccl::api().multimem_pointer, layout.windows[0], layout.offsets[0],
                &layout.multimem);
  }
  return layout;
}

SharedLayout DeviceRoute::ShareFromXla(void* buffer) {
  if (!group_.comm) return {};
  void* base;
  size_t size;
  cuda::Check(driver().address_range, &base, &size, buffer);
  return xla_windows_->Share({static_cast<std::byte*>(base), size, cuda::BufferId(buffer)}, buffer);
}

SharedLayout DeviceRoute::ShareFromHeap(void* buffer) {
  const Allocation segment = heap_index_.Find(buffer).value_or(Allocation{});
  const uint64_t offset = uintptr_t(buffer) - uintptr_t(segment.base);
  auto notes =
      Meet(heap_windows_.contains(segment.id) ? kNothing : kWindow, {int64_t(segment.id), offset});
  for (int peer = 0; peer < size_; ++peer) {
    if (notes[peer].place.window) continue;
    Fail<Refusal>("an operand that must be a symmetric array is not in the symmetric heap on rank ",
                  peer, ". Make it with jax_ext.symmetric, and pass it to the jitted function and ",
                  "the kernel as it is. If the kernel updates it, donate it and return the ",
                  "update, or XLA moves it to a copy");
  }
  for (int peer = 0; peer < size_; ++peer) {
    if (notes[peer].place == notes[rank_].place) continue;
    Fail<Refusal>("the ranks passed shards of different symmetric arrays; all must pass the same");
  }
  if (!group_.comm) return {};
  if (std::ranges::any_of(notes, &Note::need)) {
    ForgetSegment(segment.id);
    heap_windows_.emplace(segment.id, connection_->Register(segment));
    heap_windows_hash_ ^= segment.id;
  }
  SharedLayout layout{};
  for (int peer = 0; peer < size_; ++peer) {
    SetPlace(layout, peer, heap_windows_.at(segment.id), offset);
  }
  return layout;
}

void DeviceRoute::Publish(const PeerTables::Key& key, std::span<const uint64_t> content) {
  counters.table_updates += tables_.Update(key, content, run_);
}

std::array<DeviceRoute::Note, kMaxRanks> DeviceRoute::Meet(Need need, WindowTable::Place place) {
  return group_.exchange->AllGather(Note{fingerprint_, need, place, heap_windows_hash_}, Timeout());
}

void DeviceRoute::Launch(const KernelCall& call, Buffers buffers, Capture* capture,
                         cuda::Stream stream) try {
  if (stream != stream_ && !capture) {
    Fail("it is on a stream of its own, where it could overlap the group's other collectives; ",
         "take it out of compute_on");
  }
  Select(call.collective->fingerprint, call.collective->nccl_version);
  auto* metadata = connection_ ? connection_->FindMetadata(nccl_version_) : nullptr;
  if (!metadata) Fail("it was launched without being initialized");
  metadata->header.call = fingerprint_;
  metadata->header.timeout_ns = Timeout().count() * 1e9;
  metadata->header.fault_note = faults_.note();
  if (capture) *capture = {this, metadata->hash};
  launched_ = metadata;
  call.Launch(device_, buffers, stream, this);
  ++counters.device_calls;
} catch (...) {
  group_.exchange->Abandon();
  throw;
}

std::span<const std::byte> DeviceRoute::Metadata() const {
  return std::as_bytes(std::span(launched_, 1)).first(offsetof(Connection::Metadata, hash));
}

const void* DeviceRoute::Table(void* address, const TensorMapFields* map) const {
  return tables_.Find({address, map ? std::optional(*map) : std::nullopt, with_multimem_});
}

WindowTable::Backend DeviceRoute::WindowBackend() {
  return {
      .all_gather =
          [this](WindowTable::Place mine) {
            WindowTable::Places places;
            std::ranges::transform(Meet(kNothing, mine), places.begin(), &Note::place);
            return places;
          },
      .register_window = [this](const Allocation& given) { return connection_->Register(given); },
      .deregister_window =
          [this](const Window& window) {
            cuda::Check(driver().synchronize_stream, stream_);
            connection_->Deregister(window);
          },
  };
}

PeerTables::Backend DeviceRoute::TableBackend() {
  return {
      .allocate =
          [this](size_t bytes) {
            table_chunks_.emplace_back(&device_, Memory::kDevice, bytes, counters.workspace_bytes);
            return reinterpret_cast<uint64_t*>(table_chunks_.back().data());
          },
      // On the stream, because earlier runs may still have to read the old value.
      .write =
          [this](uint64_t* address, uint64_t value) {
            cuda::Check(driver().write_value, stream_, address, value, 0);
          },
  };
}

}  // namespace jax_ext
