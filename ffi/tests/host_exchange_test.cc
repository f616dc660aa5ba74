#include "ffi/runtime/team/host_exchange.h"

#include <unistd.h>

#include <barrier>

#include "ffi/testing/fails_with.h"
#include "ffi/testing/ranks.h"

using namespace jax_ext;
using namespace std::chrono_literals;

namespace {

const std::string kName = "/jax_ext-test-" + std::to_string(getpid());

struct Message {
  uint64_t call;
  int64_t window;
  uint64_t offset;
};

template <typename Body>
void WithExchange(int size, Body body) {
  std::barrier opened(size);
  OnRanks(size, [&](int rank) {
    HostExchange exchange(kName, rank, size);
    opened.arrive_and_wait();
    EXPECT_TRUE(exchange.Seal());
    body(exchange, rank);
  });
  EXPECT_NE(access(("/dev/shm" + kName).c_str(), F_OK), 0);
}

TEST(HostExchange, EveryRoundGathersEveryRank) {
  for (int size : {1, 2, 3, 8}) {
    WithExchange(size, [&](HostExchange& exchange, int rank) {
      for (uint64_t round = 0; round < 2000; ++round) {
        if (round % 97 == uint64_t(rank)) std::this_thread::sleep_for(200us);
        auto messages = exchange.AllGather(Message{round, rank, round * 8 + rank}, 30s);
        for (int peer = 0; peer < size; ++peer) {
          EXPECT_EQ(messages[peer].window, peer);
          EXPECT_EQ(messages[peer].offset, round * 8 + peer);
        }
      }
    });
  }
}

TEST(HostExchange, ALateRankFailsOnBothSides) {
  std::barrier gave_up(2);
  WithExchange(2, [&](HostExchange& exchange, int rank) {
    if (rank == 0) {
      EXPECT_TRUE(FailsWith("rank 1 of", [&] { exchange.AllGather(Message{}, 10ms); }));
    }
    gave_up.arrive_and_wait();
    EXPECT_TRUE(
        FailsWith("rank 0 of the group gave up", [&] { exchange.AllGather(Message{}, 30s); }));
  });
}

TEST(HostExchange, AbandoningWakesTheOthers) {
  WithExchange(3, [](HostExchange& exchange, int rank) {
    if (rank == 2) return exchange.Abandon();
    EXPECT_TRUE(
        FailsWith("rank 2 of the group gave up", [&] { exchange.AllGather(Message{}, 30s); }));
  });
}

TEST(HostExchange, DifferentCallsFail) {
  WithExchange(2, [](HostExchange& exchange, int rank) {
    EXPECT_TRUE(FailsWith("different collective",
                          [&] { exchange.AllGather(Message{uint64_t(rank), 0, 0}, 30s); }));
  });
}

TEST(HostExchange, SealNoticesAMissingRank) { EXPECT_FALSE(HostExchange(kName, 0, 2).Seal()); }

}  // namespace
