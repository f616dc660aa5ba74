#include "ffi/runtime/cuda/fault_reporter.h"

#include <atomic>
#include <condition_variable>
#include <cstdio>
#include <set>

namespace jax_ext {
namespace {

using namespace std::chrono_literals;
using detail::FaultMessage;

constexpr size_t kPageMessages = 4096;

// Never destroyed: other threads may still report while the process exits.
struct Log {
  std::mutex reporters_mutex;  // Taken before a reporter's own, and that before the next.
  std::set<FaultReporter*> reporters;
  bool is_watching = true;
  std::mutex lines_mutex;
  std::vector<std::string> lines;
}& fault_log = *new Log;

}  // namespace

std::string DescribeFault(uint64_t fault) {
  const int peer = int(unsigned(fault) >> FaultMessage::kPeerShift) - 1;
  const std::string rank = peer < 0 ? "a rank" : Concat("rank ", peer);
  switch (fault % (1 << FaultMessage::kPeerShift)) {
    case FaultMessage::kLateRank:
      return rank + " did not arrive within JAX_EXT_TIMEOUT_S";
    case FaultMessage::kOtherCall:
      return rank + " is in a different collective, or one of another shape";
    case FaultMessage::kFailedRank:
      return rank + " found a fault in its arguments; see its error";
    case FaultMessage::kLateMbarrier:
      return "Mbarrier::wait did not end within JAX_EXT_TIMEOUT_S; check the count of arrivals, "
             "the parity, and the bytes in arrive_expecting";
    case FaultMessage::kBadGroupSizes:
      return "group_sizes has a negative entry, or adds up to more than the rows; clip it first";
    case FaultMessage::kSliceOutOfBounds:
      return "a slice has a negative size, or lies outside operand or its receiver's output; "
             "correct input_offsets, send_sizes and output_offsets, or enlarge output";
    case FaultMessage::kOtherReceiveSizes:
      return "recv_sizes differs from what the ranks send; pass the all_to_all of send_sizes";
    case FaultMessage::kSlicesOverlap:
      return "two slices are sent to the same row of one output; correct output_offsets";
    case FaultMessage::kNoSuchPeer:
      return "a put or a signal names a rank outside the team, or with rail_only on another rail";
    case FaultMessage::kNotDeclared:
      return "a signal or a context is beyond those declared; raise the count in jax_ext.Gin";
    case FaultMessage::kNoNetwork:
      return "it asks for NCCL's ncclGin, and this host has no GIN; check has_network() first";
    default:
      return Concat("it gave up with the unknown code ", unsigned(fault));
  }
}

std::vector<std::string> Faults() {
  {
    std::lock_guard lock(fault_log.reporters_mutex);
    for (FaultReporter* reporter : fault_log.reporters) reporter->Poll();
  }
  std::lock_guard lock(fault_log.lines_mutex);
  return fault_log.lines;
}

void StopWatchingForFaults() {
  std::lock_guard lock(fault_log.reporters_mutex);
  fault_log.is_watching = false;
}

FaultReporter::FaultReporter(const Device& device)
    : device_(device), thread_([this](std::stop_token stop) {
        std::condition_variable_any stopped;
        std::mutex unshared;
        std::unique_lock lock(unshared);
        while (!stopped.wait_for(lock, stop, 200ms, [&] { return stop.stop_requested(); })) {
          std::lock_guard lock(fault_log.reporters_mutex);
          if (fault_log.is_watching) Poll();
        }
      }) {
  std::lock_guard lock(fault_log.reporters_mutex);
  fault_log.reporters.insert(this);
}

FaultReporter::~FaultReporter() {
  std::lock_guard lock(fault_log.reporters_mutex);
  Poll();
  fault_log.reporters.erase(this);
}

FaultMessage* FaultReporter::NewMessage(std::optional<int> rank) {
  // Allocating can wait for the GPU, and that for Poll, so it has a lock of its own.
  std::lock_guard pages_lock(pages_mutex_);
  if (messages_ % kPageMessages == 0) {
    pages_.emplace_back(&device_, Memory::kPinned, kPageMessages * sizeof(FaultMessage),
                        counters.fault_message_bytes);
  }
  auto* message = new (pages_.back().data() + messages_++ % kPageMessages * sizeof(FaultMessage))
      FaultMessage{};
  std::lock_guard lock(mutex_);
  writers_.emplace(message, Writer{rank});
  return message;
}

void FaultReporter::Remember(FaultMessage* message, unsigned call, std::string_view name) {
  std::lock_guard lock(mutex_);
  writers_.at(message).names.try_emplace(call, name);
}

void FaultReporter::Poll() {
  std::lock_guard lock(mutex_);
  for (auto& [message, writer] : writers_) {
    if (std::atomic_ref(message->printed)) continue;
    const uint64_t hearsay = std::atomic_ref(message->hearsay);
    if (hearsay) std::this_thread::sleep_for(10ms);  // For the rank's slower blocks.
    uint64_t fault = std::atomic_ref(message->fault);
    if (!(fault = fault ? fault : hearsay)) continue;
    std::string line = Concat("jax_ext kernel '", writer.names[fault >> FaultMessage::kCallShift],
                              "' on ", writer.rank ? Concat("rank ", *writer.rank, ", ") : "",
                              "GPU ", device_.ordinal(), ": ", DescribeFault(fault));
    std::fprintf(stderr, "%s\n", line.c_str());
    std::lock_guard lines_lock(fault_log.lines_mutex);
    fault_log.lines.push_back(std::move(line));
    std::atomic_ref(message->printed) = 1;
  }
}

}  // namespace jax_ext
