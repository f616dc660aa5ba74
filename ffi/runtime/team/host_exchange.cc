#include "ffi/runtime/team/host_exchange.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <cstring>
#include <thread>

#include "ffi/core/error.h"

namespace jax_ext {

using namespace std::chrono_literals;

// A new shared-memory file is all zeros, which is this struct's initial state.
struct HostExchange::Board {
  struct alignas(64) Slot {
    std::atomic<uint64_t> round;
    std::byte message[kMaxMessageBytes];
  };

  std::atomic<int> attached;
  std::atomic<int> quitter_plus_one;
  // Two sets suffice: a rank starts round n + 2 only after all have posted n + 1, and so read n.
  Slot slots[2][kMaxRanks];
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
  const auto& posted = board_->slots[round_ % 2][peer].round;
  auto start = std::chrono::steady_clock::now();
  while (true) {
    // Read first: a rank that posted and then gave up has left a message that says more.
    bool abandoned = board_->quitter_plus_one != 0;
    if (posted.load(std::memory_order_acquire) == round_) return;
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

void HostExchange::AllGather(const void* mine, void* all, size_t bytes, Seconds timeout) {
  CheckNotAbandoned();
  auto& slots = board_->slots[++round_ % 2];
  std::memcpy(slots[rank_].message, mine, bytes);
  slots[rank_].round.store(round_, std::memory_order_release);
  for (int peer = 0; peer < size_; ++peer) {
    WaitFor(peer, timeout);
    std::memcpy(static_cast<std::byte*>(all) + peer * bytes, slots[peer].message, bytes);
    if (std::memcmp(slots[peer].message, mine, sizeof(uint64_t)) != 0) {
      Abandon();
      Fail("rank ", peer, " of the group is in a different collective, or one of another shape; ",
           "all ranks must make the same calls in the same order");
    }
  }
  CheckNotAbandoned();
}

}  // namespace jax_ext
