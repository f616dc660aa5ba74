#include "ffi/runtime/memory/heap.h"

#include <algorithm>
#include <span>
#include <utility>

#include "ffi/runtime/base/cleaner.h"

namespace jax_ext {
namespace {

void CheckSameRequest(const std::vector<Heap::Message>& messages) {
  for (const Heap::Message& other : messages) {
    if (other.bytes == messages[0].bytes && other.fingerprint == messages[0].fingerprint) continue;
    Fail<std::invalid_argument>(
        "the processes ask for symmetric arrays of different sizes, shapes or dtypes (",
        messages[0].bytes, " and ", other.bytes,
        " bytes a shard); all must make the same calls in the same order");
  }
}

}  // namespace

Heap::Block::Block(const Lease& lease, uint64_t number, std::shared_ptr<Freed> freed,
                   bool in_new_segment)
    : in_new_segment(in_new_segment),
      segment_(lease.arena->segment),
      offset_(lease.offset),
      number_(number),
      freed_(std::move(freed)),
      in_use_(counters.bytes_in_use, lease.size * segment_->shards.size()) {}

Heap::Block::~Block() {
  std::lock_guard lock(freed_->mutex);
  freed_->leases.push_back(number_);
}

std::unique_ptr<Heap::Block> Heap::Allocate(size_t bytes, uint64_t fingerprint,
                                            const AllGather& all_gather) {
  std::lock_guard lock(mutex_);
  CheckSameRequest(TradeFrees({kRequest, bytes, fingerprint}, all_gather));
  bytes = RoundUp(std::max<size_t>(bytes, 1), kAlignment);
  if (auto block = TryLease(bytes, false)) return block;
  Grow(bytes, all_gather);
  return TryLease(bytes, true);
}

void Heap::Rendezvous(Phase phase, const AllGather& all_gather) {
  std::lock_guard lock(mutex_);
  Gather({phase}, all_gather);
}

std::vector<Heap::Message> Heap::Gather(Message message, const AllGather& all_gather) {
  message.random = random_();
  // If this throws, the others may have got further.
  message.is_new = !std::exchange(in_step_, false);
  auto messages = all_gather(message);
  if (std::ranges::count(messages, message.phase, &Message::phase) != std::ssize(messages)) {
    Fail<std::invalid_argument>(
        "another process asked for a symmetric array that cannot be made, or failed or was "
        "interrupted while it made one; see its log, and call again in all processes");
  }
  in_step_ = !message.is_new || message.phase == kRequest;
  return messages;
}

std::vector<Heap::Message> Heap::TradeFrees(Message request, const AllGather& all_gather) {
  constexpr size_t kListed = std::extent_v<decltype(Message::freed)>;
  std::vector<uint64_t> freed;
  {
    std::lock_guard lock(freed_->mutex);
    freed.swap(freed_->leases);
  }
  while (true) {
    request.freed_count = freed.size();
    for (size_t at = 0; at < kListed && !freed.empty(); ++at, freed.pop_back()) {
      request.freed[at] = freed.back();
    }
    auto messages = Gather(request, all_gather);
    // One process's runtime has started again, so all do. Old blocks keep their segments.
    if (std::ranges::any_of(messages, &Message::is_new)) {
      leases_.clear(), arenas_.clear();
      count_ = 0;
      freed_ = std::make_shared<Freed>();
      return messages;
    }
    uint64_t most = 0;
    for (const Message& message : messages) {
      const size_t listed = std::min<size_t>(message.freed_count, kListed);
      for (uint64_t lease : std::span(message.freed, listed)) Release(lease, messages.size());
      most = std::max(most, message.freed_count);
    }
    if (most <= kListed) return messages;
  }
}

void Heap::Release(uint64_t number, size_t processes) {
  Lease& lease = leases_.at(number);
  if (++lease.processes_done < processes) return;
  lease.arena->gaps.Give(lease.offset, lease.size);
  leases_.erase(number);
}

std::unique_ptr<Heap::Block> Heap::TryLease(size_t bytes, bool in_new_segment) {
  for (auto& [_, arena] : arenas_) {
    if (auto offset = arena.gaps.Take(bytes)) {
      const Lease& lease = leases_[++count_] = {&arena, *offset, bytes, 0};
      return std::unique_ptr<Block>(new Block(lease, count_, freed_, in_new_segment));
    }
  }
  return nullptr;
}

void Heap::Grow(size_t bytes, const AllGather& all_gather) {
  // Unused arenas are too small for this block, and the new one can serve in their place.
  std::erase_if(arenas_, [](const auto& entry) { return entry.second.gaps.IsUnused(); });
  size_t held = 0;
  for (const auto& [_, arena] : arenas_) held += arena.segment->size;
  const size_t least = RoundUp(bytes, kPageBytes);

  std::vector<Message> messages;
  std::exception_ptr fault;
  for (size_t size : {std::max(least, std::clamp(held, kLeastGrowth, kMostGrowth)), least}) {
    // Memory is free only when every rank that mapped it has let go. A slow one costs only room.
    cleaner::Wait(Timeout() / 2);
    const uint64_t tag = Gather({kMakingRoom}, all_gather)[0].random | 1;
    std::shared_ptr<Segment> segment;
    try {
      segment = new_segment_(tag, size);
    } catch (const OutOfMemory&) {
    } catch (...) {
      fault = std::current_exception();  // The others must not be left waiting.
    }
    messages = Gather({.phase = kGrowing, .has_no_room = !segment}, all_gather);
    if (std::ranges::none_of(messages, &Message::has_no_room)) {
      arenas_.emplace(++count_, Arena{std::move(segment), FreeList(size)});
      return;
    }
  }
  if (fault) std::rethrow_exception(fault);
  Fail<OutOfMemory>("out of memory: ", std::ranges::count(messages, 1u, &Message::has_no_room),
                    " of ", messages.size(), " processes have no room for ", least,
                    " more bytes of symmetric memory on each device, beside the heap's ", held,
                    "; free symmetric arrays in all processes, or ", kHowToLeaveRoom);
}

}  // namespace jax_ext
