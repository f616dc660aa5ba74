#include "ffi/runtime/team/host_exchange.h"

#include <unistd.h>

#include <barrier>

#include "ffi/testing/check.h"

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
    CHECK(exchange.Seal());
    body(exchange, rank);
  });
  CHECK(access(("/dev/shm" + kName).c_str(), F_OK) != 0);
}

void EveryRoundGathersEveryRank() {
  for (int size : {1, 2, 3, 8}) {
    WithExchange(size, [&](HostExchange& exchange, int rank) {
      for (uint64_t round = 0; round < 2000; ++round) {
        if (round % 97 == uint64_t(rank)) std::this_thread::sleep_for(200us);
        auto messages = exchange.AllGather(Message{round, rank, round * 8 + rank}, 30s);
        for (int peer = 0; peer < size; ++peer) {
          CHECK(messages[peer].window == peer && messages[peer].offset == round * 8 + peer);
        }
      }
    });
  }
}

void ALateRankFailsOnBothSides() {
  std::barrier gave_up(2);
  WithExchange(2, [&](HostExchange& exchange, int rank) {
    if (rank == 0) CHECK(FailsWith("rank 1 of", [&] { exchange.AllGather(Message{}, 10ms); }));
    gave_up.arrive_and_wait();
    CHECK(FailsWith("rank 0 of the group gave up", [&] { exchange.AllGather(Message{}, 30s); }));
  });
}

void AbandoningWakesTheOthers() {
  WithExchange(3, [](HostExchange& exchange, int rank) {
    if (rank == 2) return exchange.Abandon();
    CHECK(FailsWith("rank 2 of the group gave up", [&] { exchange.AllGather(Message{}, 30s); }));
  });
}

void DifferentCallsFail() {
  WithExchange(2, [](HostExchange& exchange, int rank) {
    CHECK(FailsWith("different collective",
                    [&] { exchange.AllGather(Message{uint64_t(rank), 0, 0}, 30s); }));
  });
}

void SealNoticesAMissingRank() { CHECK(!HostExchange(kName, 0, 2).Seal()); }

}  // namespace

int main() {
  EveryRoundGathersEveryRank();
  ALateRankFailsOnBothSides();
  AbandoningWakesTheOthers();
  DifferentCallsFail();
  SealNoticesAMissingRank();
}
