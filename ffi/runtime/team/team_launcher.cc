#include "ffi/runtime/team/team_launcher.h"

#include "ffi/runtime/base/timeout.h"

namespace jax_ext {
namespace {

template <typename T>
std::span<const uint64_t> AsWords(const std::vector<T>& entries) {
  return {reinterpret_cast<const uint64_t*>(entries.data()), entries.size() * sizeof(T) / 8};
}

}  // namespace

TeamLauncher::TeamLauncher(Device& device, const Group& group)
    : device_(device),
      size_(group.properties.nRanks),
      fault_message_(device.faults().NewMessage(group.properties.rank)),
      tables_({
          .allocate =
              [this](size_t bytes) {
                table_chunks_.emplace_back(&device_, Memory::kDevice, bytes,
                                           counters.workspace_bytes);
                return reinterpret_cast<uint64_t*>(table_chunks_.back().data());
              },
          // On the stream, because earlier runs may still have to read the old value.
          .write = [this](uint64_t* address,
                          uint64_t value) { cuda::Write(address, value, stream_); },
      }) {}

void TeamLauncher::Remember(const KernelCall& call) {
  device_.faults().Remember(fault_message_, call.collective->fingerprint, call.name);
}

void TeamLauncher::Publish(const KernelCall& call, Buffers buffers, bool multimem, uint64_t pass,
                           CUstream stream, const Share& share) {
  stream_ = stream;
  for (const Parameter& parameter : call.parameters) {
    if (auto* shared = std::get_if<SharedParameter>(&parameter)) {
      counters.table_updates += tables_.Update({buffers[shared->buffer], {}, multimem},
                                               AsWords(share(shared->buffer)), pass);
    } else if (auto* shared = std::get_if<SharedTensorMapParameter>(&parameter)) {
      const TensorMapParameter& map = shared->map;
      const auto pages = share(map.buffer);
      struct alignas(64) Map {
        uint64_t words[kTensorMapBytes / 8];
      };
      std::vector<Map> maps(size_);
      for (int peer = 0; peer < size_; ++peer) {
        if (void* address = pages[peer / kMaxRanks].addresses[peer % kMaxRanks]) {
          EncodeWithDriver(map.fields, TensorAddress(map, address), &maps[peer]);
        }
      }
      counters.table_updates += tables_.Update(
          {TensorAddress(map, buffers[map.buffer]), map.fields, multimem}, AsWords(maps), pass);
    }
  }
}

void TeamLauncher::Launch(const KernelCall& call, Buffers buffers, bool multimem,
                          Connection::Metadata& metadata, CUstream stream) {
  metadata.header.call = call.collective->fingerprint;
  metadata.header.timeout_ns = Timeout().count() * 1e9;
  metadata.header.fault_message = fault_message_;
  multimem_ = multimem, launched_ = &metadata;
  call.Launch(device_, buffers, stream, this);
  ++counters.device_calls;
}

std::span<const std::byte> TeamLauncher::Metadata() const {
  return std::as_bytes(std::span(launched_, 1)).first(offsetof(Connection::Metadata, hash));
}

const void* TeamLauncher::Table(void* address, const TensorMapFields* map) const {
  return tables_.Find({address, map ? std::optional(*map) : std::nullopt, multimem_});
}

}  // namespace jax_ext
