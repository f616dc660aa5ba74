#include "ffi/runtime/cuda/kernel_call.h"

#include <algorithm>

namespace jax_ext {
namespace {

// Calls on many shapes share one cubin, so it is kept once.
std::shared_ptr<const std::string> KeepCubin(const std::string& digest, std::string_view cubin) {
  static std::mutex mutex;
  // Never destroyed: XLA's threads may still compile while the process exits.
  static auto& cubins = *new std::map<std::string, std::weak_ptr<const std::string>>;
  std::lock_guard lock(mutex);
  auto kept = cubins[digest].lock();
  if (!kept) {
    cubins[digest] = kept = std::make_shared<const std::string>(cubin);
    std::erase_if(cubins, [](const auto& entry) { return entry.second.expired(); });
  }
  return kept;
}

bool IsShared(const Parameter& parameter) {
  return std::holds_alternative<SharedParameter>(parameter) ||
         std::holds_alternative<SharedTensorMapParameter>(parameter);
}

}  // namespace

KernelCall::KernelCall(const Attributes& attributes) {
  const int64_t format = attributes.Integer("format");
  if (format < 1 || format > kFormatVersion) {
    Fail("the program is stored in format ", format, ", but this jax_ext reads formats 1 to ",
         kFormatVersion, "; upgrade jax_ext");
  }
  auto list = [&](std::string_view name) {
    auto words = attributes.Words(name);
    return std::vector(words.begin(), words.end());
  };
  auto optional_list = [&](std::string_view name) {
    return attributes.Has(name) ? list(name) : std::vector<int64_t>();
  };
  auto triple = [&](std::string_view name) -> std::array<unsigned, 3> {
    auto words = attributes.Words(name);
    if (words.size() != 3) Fail("attribute '", name, "' must have three entries");
    return {unsigned(words[0]), unsigned(words[1]), unsigned(words[2])};
  };
  name = attributes.Text("name");
  shape = {triple("grid"),
           triple("block"),
           triple("cluster"),
           unsigned(attributes.Integer("shared_memory")),
           attributes.Integer("start_early") != 0,
           attributes.Has("cooperative") && attributes.Integer("cooperative")};
  buffer_count_ = attributes.Integer("buffer_count");
  parameters = DecodeParameters(attributes.Words("parameters"), buffer_count_);
  const auto zeroed = optional_list("zeroed");
  for (size_t at = 0; at < zeroed.size(); at += 2) {
    if (at + 1 == zeroed.size() || size_t(zeroed[at]) >= buffer_count_ || zeroed[at + 1] < 0) {
      Fail("attribute 'zeroed' must hold pairs of a buffer and its size");
    }
    zeroed_.emplace_back(zeroed[at], zeroed[at + 1]);
  }
  digest_ = attributes.Text("digest");
  symbol_ = attributes.Text("symbol");
  cubin_ = KeepCubin(digest_, attributes.Text("cubin"));
  capability_ = attributes.Integer("capability");
  if (!attributes.Has("groups")) return;

  collective = {list("groups"),
                attributes.Integer("group_size"),
                uint64_t(attributes.Integer("fingerprint")),
                int(attributes.Integer("nccl_version")),
                optional_list("host_call"),
                optional_list("symmetric"),
                optional_list("switch_call"),
                optional_list("needs_multimem"),
                std::ranges::any_of(parameters, IsShared)};
  if (format == 1) {  // It did not say, and this was its one built-in with atomics.
    collective->uses_peer_atomics = symbol_ == "jax_ext_all_gather_matmul";
  } else {
    collective->uses_multimem = attributes.Integer("multimem");
    collective->uses_peer_atomics = attributes.Integer("peer_atomics");
  }
  auto check_rows = [](const char* name, size_t count, int64_t size) {
    if (size < 1 || count % size != 0) Fail("the stored ", name, " are not of size ", size);
  };
  check_rows("groups", collective->groups.size(), collective->group_size);
  if (attributes.Has("processes")) {
    collective->processes = list("processes");
    collective->process_size = attributes.Integer("process_size");
    check_rows("processes", collective->processes.size(), collective->process_size);
  }
  collective->is_wide = attributes.Has("wide");
  collective->only_host = attributes.Has("only_host");
  if (attributes.Has("receive_bytes")) {
    collective->receive_bytes = attributes.Integer("receive_bytes");
  }
  ReadStaging(optional_list("gin"), optional_list("staged"));
}

void KernelCall::ReadStaging(std::span<const int64_t> gin, std::span<const int64_t> staged) {
  if (!gin.empty()) {
    if (gin.size() != 6) Fail("attribute 'gin' must have six entries");
    collective->gin = {int(gin[0]), int(gin[1]), int(gin[2]), int(gin[3]), !!gin[4], !!gin[5]};
  }
  for (; !staged.empty(); staged = staged.subspan(4)) {
    if (staged.size() < 4 || size_t(staged[0]) >= buffer_count_ || staged[1] < 1) {
      Fail("attribute 'staged' must hold buffers, each with its size and two flags");
    }
    collective->staged.push_back({size_t(staged[0]), size_t(staged[1]), !!staged[2], !!staged[3]});
  }
  for (const Parameter& parameter : parameters) {
    auto* map = std::get_if<SharedTensorMapParameter>(&parameter);
    auto* shared = std::get_if<SharedParameter>(&parameter);
    if (!map && !shared) continue;
    const size_t buffer = map ? map->map.buffer : shared->buffer;
    collective->can_stage &= std::ranges::count(collective->symmetric, int64_t(buffer)) ||
                             std::ranges::count(collective->staged, buffer, &Staged::buffer);
  }
}

void KernelCall::CheckCount(Buffers buffers) const {
  if (buffers.size() < buffer_count_) {
    Fail("the call has ", buffers.size(), " buffers, but was stored with ", buffer_count_);
  }
}

const LoadedKernel& KernelCall::Load(Device& device) const {
  const LoadedKernel& kernel = device.Load({digest_, *cubin_, symbol_, capability_, name});
  kernel.CheckFits(shape);
  return kernel;
}

const LoadedKernel& KernelCall::LoadSibling(Device& device, std::string_view symbol) const {
  return device.Load({digest_ + std::string(symbol), *cubin_, symbol, capability_, name});
}

void KernelCall::Launch(Device& device, Buffers buffers, CUstream stream, Peers* peers) const {
  const LoadedKernel& kernel = Load(device);
  PackedParameters packed(parameters, buffers, EncodeWithDriver, peers);
  for (auto [buffer, size] : zeroed_) cuda::Zero(buffers[buffer], size, stream);
  kernel.Launch(shape, packed.Addresses().data(), stream);
}

}  // namespace jax_ext
