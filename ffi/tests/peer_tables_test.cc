#include "ffi/runtime/team/peer_tables.h"

#include <algorithm>
#include <deque>

#include "ffi/testing/fails_with.h"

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

TEST(PeerTables, ATableKeepsItsAddressAndFollowsItsContent) {
  writes = 0;
  PeerTables tables(kBackend);
  char buffer;
  PeerTables::Key key{&buffer, {}}, map{&buffer, TensorMapFields{}};
  EXPECT_TRUE(FailsWith("moved a shared buffer", [&] { tables.Find(key); }));
  EXPECT_TRUE(tables.Update(key, Content(1), 1));
  auto* table = static_cast<const uint64_t*>(tables.Find(key));
  EXPECT_TRUE(std::ranges::equal(std::span(table, 25), Content(1)));
  EXPECT_TRUE(!tables.Update(key, Content(1), 1) && !tables.Update(key, Content(1), 2));
  EXPECT_TRUE(tables.Update(key, Content(2), 3));
  EXPECT_EQ(tables.Find(key), table);
  EXPECT_EQ(table[24], 2);
  EXPECT_EQ(writes, 26);
  EXPECT_TRUE(tables.Update(map, Content(3), 3));
  EXPECT_EQ(tables.Find(map), table + 32);
  // An earlier call of this run needs what the table holds.
  EXPECT_TRUE(FailsWith("same compiled program", [&] { tables.Update(key, Content(4), 3); }));
}

TEST(PeerTables, TablesFillOneChunkAfterAnother) {
  chunks.clear();
  PeerTables tables(kBackend);
  std::vector<char> buffers(PeerTables::kChunkBytes / 256 + 1);
  for (int run = 1; run <= 3; ++run) {
    for (char& buffer : buffers) tables.Update({&buffer, {}}, Content(run), run);
  }
  EXPECT_EQ(chunks.size(), 2);
  EXPECT_EQ(tables.Find({&buffers.back(), {}}), chunks[1].data());
}

}  // namespace
