#include "ffi/runtime/team/host_exchange.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <cerrno>
#include <cstring>
#include <thread>

#include "ffi/core/error.h"
#include "ffi/runtime/base/counters.h"

namespace jax_ext {

using namespace std::chrono_literals;

// A new shared-memory file is all zeros, which is this struct's initial state.
struct HostExchange::Board {
  struct alignas(64) Slot {
    std::atomic<uint64_t> round;
    std::byte message[kMaxMessageBytes];
  };

  struct Rank {
    alignas(64) std::atomic<uint64_t> round;  // The latest that it has posted or skipped.
    // Two suffice: it posts a third message only after all have reached the second's round.
    Slot slots[2];
  };

  std::atomic<int> attached;
  std::atomic<int> quitter_plus_one;
  // The furthest round that any rank has skipped, above a bit for each rank that has left. In one
  // word, so that skipping and leaving exclude each other.
  alignas(64) std::atomic<uint64_t> skipping;
  Rank ranks[kMaxRanks];
};

HostExchange::HostExchange(std::string name, int rank, int size)
    : name_(std::move(name)), rank_(rank), size_(size) {
  int file = shm_open(name_.c_str(), O_CREAT | O_RDWR, 0600);
  if (file < 0) Fail("cannot create /dev/shm", name_, ": ", std::strerror(errno));
  // Unlike ftruncate, this reports a full /dev/shm now and not by SIGBUS later.
  int error = posix_fallocate(file, 0, sizeof(Board));
  void* memory = MAP_FAILED;
  if (!error) {
    memory = mmap(nullptr, sizeof(Board), PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
    error = errno;
  }
  close(file);
  if (memory == MAP_FAILED) {
    shm_unlink(name_.c_str());
    Fail("cannot map /dev/shm", name_, ": ", std::strerror(error));
  }
  board_ = static_cast<Board*>(memory);
  ++board_->attached;
}

HostExchange::~HostExchange() {
  if (!name_.empty()) Seal();
  munmap(board_, sizeof(Board));
}

bool HostExchange::Seal() {
  shm_unlink(name_.c_str());
  name_.clear();
  return board_->attached == size_;
}

void HostExchange::Abandon() {
  int nobody = 0;
  board_->quitter_plus_one.compare_exchange_strong(nobody, rank_ + 1);
}

void HostExchange::CheckNotAbandoned() const {
  if (int quitter = board_->quitter_plus_one) {
    Fail("rank ", quitter - 1, " of the group gave up after an error; see its log and restart");
  }
}

void HostExchange::WaitFor(int peer, Seconds timeout) {
  const auto& posted = board_->ranks[peer].round;
  auto start = std::chrono::steady_clock::now();
  while (true) {
    // Read first: a rank that posted and then gave up has left a message that says more.
    bool abandoned = board_->quitter_plus_one != 0;
    if (posted.load(std::memory_order_acquire) >= round_) return;
    if (abandoned) CheckNotAbandoned();
    auto waited = std::chrono::steady_clock::now() - start;
    if (waited > timeout) {
      Abandon();
      Fail("rank ", peer, " of the group did not arrive within ", timeout.count(),
           " s; check that it is alive and makes the same calls, or raise JAX_EXT_TIMEOUT_S");
    }
    if (waited > 1ms) {
      std::this_thread::sleep_for(50us);
    } else if (waited > 5us) {
      std::this_thread::yield();
    }
  }
}

void HostExchange::FailOtherCall(int peer) {
  Abandon();
  Fail("rank ", peer, " of the group is in a different collective, or one of another shape; ",
       "all ranks must make the same calls in the same order");
}

bool HostExchange::AllGather(const void* mine, void* all, size_t bytes, Seconds timeout) {
  CheckNotAbandoned();
  ++counters.rendezvous;
  Board::Slot& posted = board_->ranks[rank_].slots[++gathers_ % 2];
  std::memcpy(posted.message, mine, bytes);
  posted.round.store(++round_, std::memory_order_release);
  board_->ranks[rank_].round.store(round_, std::memory_order_release);
  skipper_ = -1;
  for (int peer = 0; peer < size_; ++peer) {
    WaitFor(peer, timeout);
    auto& slots = board_->ranks[peer].slots;
    auto* slot = std::ranges::find(slots, round_, [](auto& slot) { return slot.round.load(); });
    if (slot == std::end(slots)) {
      skipper_ = peer;
      continue;
    }
    std::memcpy(static_cast<std::byte*>(all) + peer * bytes, slot->message, bytes);
    if (std::memcmp(slot->message, mine, sizeof(uint64_t)) != 0) FailOtherCall(peer);
  }
  CheckNotAbandoned();
  return skipper_ < 0;
}

bool HostExchange::Skip() {
  CheckNotAbandoned();
  const uint64_t mine = (round_ + 1) << kMaxRanks;
  uint64_t state = board_->skipping;
  do {
    if (state % (1 << kMaxRanks)) return false;
  } while (state < mine && !board_->skipping.compare_exchange_weak(state, mine));
  board_->ranks[rank_].round.store(++round_, std::memory_order_release);
  return true;
}

bool HostExchange::Leave() {
  uint64_t state = board_->skipping;
  do {
    if (state >> kMaxRanks > round_ && !board_->quitter_plus_one) return false;
  } while (!board_->skipping.compare_exchange_weak(state, state | 1 << rank_));
  return true;
}

void HostExchange::Return() { board_->skipping &= ~(uint64_t(1) << rank_); }

}  // namespace jax_ext
