// Small tables in device memory that tell a kernel where its peers' buffers are.
//
// XLA captures a launch again only when this rank's buffers move. So a launch holds just the
// address of a table, which is fixed for each of this rank's buffers, and the table is brought up
// to date before each run. Tables last as long as the runtime, as graphs may refer to them.
#pragma once

#include <functional>
#include <map>
#include <optional>
#include <span>
#include <vector>

#include "ffi/core/parameters.h"

namespace jax_ext {

class PeerTables {
 public:
  static constexpr size_t kChunkBytes = 1 << 20;

  // A buffer, or a tensor map that starts at `address`.
  struct Key {
    void* address;
    std::optional<TensorMapFields> map;
    bool with_multimem = false;

    auto operator<=>(const Key&) const = default;
  };

  struct Backend {
    std::function<uint64_t*(size_t bytes)> allocate;
    std::function<void(uint64_t* address, uint64_t value)> write;
  };

  explicit PeerTables(Backend backend) : backend_(std::move(backend)) {}

  // Writes the words that have changed, and returns whether there were any. Within one `pass`
  // over a program's calls, a table has one content.
  bool Update(const Key& key, std::span<const uint64_t> content, uint64_t pass);

  const void* Find(const Key& key) const;

 private:
  struct Table {
    uint64_t* address;
    std::vector<uint64_t> content;
    uint64_t pass;
  };

  uint64_t* Reserve(size_t words);

  Backend backend_;
  std::span<uint64_t> free_;
  std::map<Key, Table> tables_;
};

}  // namespace jax_ext
