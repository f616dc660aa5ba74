#include "ffi/runtime/team/peer_tables.h"

#include <algorithm>
#include <utility>

#include "ffi/core/error.h"

namespace jax_ext {

bool PeerTables::Update(const Key& key, std::span<const uint64_t> content, uint64_t pass) {
  auto found = tables_.find(key);
  if (found == tables_.end())
    found = tables_.emplace(key, Table{Reserve(content.size()), {}, 0}).first;
  Table& table = found->second;
  bool in_use = std::exchange(table.pass, pass) == pass;
  if (std::ranges::equal(table.content, content)) return false;
  if (in_use) {
    Fail("two calls share a buffer on this rank but not on another; all ranks must run the same ",
         "compiled program");
  }
  for (size_t at = 0; at < content.size(); ++at) {
    if (table.content.empty() || table.content[at] != content[at]) {
      backend_.write(table.address + at, content[at]);
    }
  }
  table.content.assign(content.begin(), content.end());
  return true;
}

const void* PeerTables::Find(const Key& key) const {
  auto found = tables_.find(key);
  if (found == tables_.end()) {
    Fail("XLA moved a shared buffer after the program began; add ",
         "--xla_gpu_enable_dynamic_slice_fusion=false to XLA_FLAGS");
  }
  return found->second.address;
}

uint64_t* PeerTables::Reserve(size_t words) {
  constexpr size_t kLineWords = 16;  // Tensor maps need half of this alignment.
  words = (words + kLineWords - 1) / kLineWords * kLineWords;
  if (const size_t chunk = std::max(words, kChunkBytes / 8); free_.size() < words) {
    free_ = {backend_.allocate(8 * chunk), chunk};
  }
  return std::exchange(free_, free_.subspan(words)).data();
}

}  // namespace jax_ext
