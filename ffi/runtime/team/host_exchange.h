// An all-gather of a few words between the host threads of ranks on one machine, through POSIX
// shared memory. Unlike a collective on the GPU it does not wait for queued device work.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>

#include "ffi/core/packer.h"
#include "ffi/runtime/base/timeout.h"

namespace jax_ext {

class HostExchange {
 public:
  static constexpr size_t kMaxMessageBytes = 248;

  // Every rank gives the same name, which no other group may use.
  HostExchange(std::string name, int rank, int size);
  HostExchange(const HostExchange&) = delete;
  ~HostExchange();

  // Call once all ranks are known to have constructed theirs. Removes the name, and returns
  // whether they all found the same memory.
  bool Seal();

  // Each round, every rank calls one of the next three.
  //
  // A message's first word must be equal on all ranks. Throws if it is not, or a rank gives up or
  // is late, and the exchange then stays broken. The entries past the group's size are zero.
  template <typename Message>
  std::array<Message, kMaxRanks> AllGather(const Message& message, Seconds timeout) {
    if (auto messages = TryAllGather(message, timeout)) return *messages;
    FailOtherCall();
  }

  // The same, but gives nothing if a rank has skipped the round.
  template <typename Message>
  std::optional<std::array<Message, kMaxRanks>> TryAllGather(const Message& message,
                                                             Seconds timeout) {
    static_assert(std::is_trivially_copyable_v<Message> && sizeof message <= kMaxMessageBytes);
    std::array<Message, kMaxRanks> messages{};
    if (!AllGather(&message, messages.data(), sizeof message, timeout)) return std::nullopt;
    return messages;
  }

  // Passes a round without waiting, unless a rank has left. Then this is no round.
  bool Skip();

  // Stops all ranks from skipping, unless one has already skipped a round that this rank is yet to
  // make. That rank counts on this one staying as it is.
  bool Leave();
  void Return();

  // For the rank that made TryAllGather give nothing.
  [[noreturn]] void FailOtherCall() { FailOtherCall(skipper_); }

  int size() const { return size_; }

  // Makes every rank's current and later AllGather throw.
  void Abandon();

 private:
  struct Board;

  bool AllGather(const void* mine, void* all, size_t bytes, Seconds timeout);
  void WaitFor(int peer, Seconds timeout);
  void CheckNotAbandoned() const;
  [[noreturn]] void FailOtherCall(int peer);

  std::string name_;
  int rank_, size_, skipper_ = -1;
  uint64_t round_ = 0, gathers_ = 0;
  Board* board_;
};

}  // namespace jax_ext
