// An all-gather of a few words between the host threads of ranks on one machine, through POSIX
// shared memory. Unlike a collective on the GPU it does not wait for queued device work.
#pragma once

#include <array>
#include <cstdint>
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

  // A message's first word must be equal on all ranks. Throws if it is not, or a rank gives up or
  // is late, and the exchange then stays broken. The entries past the group's size are zero.
  template <typename Message>
  std::array<Message, kMaxRanks> AllGather(const Message& message, Seconds timeout) {
    static_assert(std::is_trivially_copyable_v<Message> && sizeof message <= kMaxMessageBytes);
    std::array<Message, kMaxRanks> messages{};
    AllGather(&message, messages.data(), sizeof message, timeout);
    return messages;
  }

  int size() const { return size_; }

  // Makes every rank's current and later AllGather throw.
  void Abandon();

 private:
  struct Board;

  void AllGather(const void* mine, void* all, size_t bytes, Seconds timeout);
  void WaitFor(int peer, Seconds timeout);
  void CheckNotAbandoned() const;

  std::string name_;
  int rank_, size_;
  uint64_t round_ = 0;
  Board* board_;
};

}  // namespace jax_ext
