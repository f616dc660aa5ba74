#include "ffi/runtime/team/peer_tables.h"

#include <algorithm>
#include <deque>

#include "ffi/testing/check.h"

using namespace jax_ext;

namespace {

std::deque<std::vector<uint64_t>> chunks;
int writes;

const PeerTables::Backend kBackend{
    [](size_t bytes) { return chunks.emplace_back(bytes / 8, 99).data(); },
    [](uint64_t* address, uint64_t value) { *address = value, ++writes; },
};

std::vector<uint64_t> Content(uint64_t last) {
  std::vector<uint64_t> words(25);
  words.back() = last;
  return words;
}

void ATableKeepsItsAddressAndFollowsItsContent() {
  PeerTables tables(kBackend);
  char buffer;
  PeerTables::Key key{&buffer, {}}, map{&buffer, TensorMapFields{}};
  CHECK(FailsWith("moved a shared buffer", [&] { tables.Find(key); }));
  CHECK(tables.Update(key, Content(1), 1));
  auto* table = static_cast<const uint64_t*>(tables.Find(key));
  CHECK(std::ranges::equal(std::span(table, 25), Content(1)));
  CHECK(!tables.Update(key, Content(1), 1) && !tables.Update(key, Content(1), 2));
  CHECK(tables.Update(key, Content(2), 3) && tables.Find(key) == table);
  CHECK(table[24] == 2 && writes == 26);
  CHECK(tables.Update(map, Content(3), 3) && tables.Find(map) == table + 32);
  // An earlier call of this run needs what the table holds.
  CHECK(FailsWith("same compiled program", [&] { tables.Update(key, Content(4), 3); }));
}

void TablesFillOneChunkAfterAnother() {
  chunks.clear();
  PeerTables tables(kBackend);
  std::vector<char> buffers(PeerTables::kChunkBytes / 256 + 1);
  for (int run = 1; run <= 3; ++run) {
    for (char& buffer : buffers) tables.Update({&buffer, {}}, Content(run), run);
  }
  CHECK(chunks.size() == 2 && tables.Find({&buffers.back(), {}}) == chunks[1].data());
}

}  // namespace

int main() {
  ATableKeepsItsAddressAndFollowsItsContent();
  TablesFillOneChunkAfterAnother();
}
