// Symmetric and pinned memory. An ordinal of HOST stands for a CPU device.
#include <nanobind/stl/array.h>
#include <nanobind/stl/function.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/tuple.h>
#include <nanobind/stl/vector.h>

#include <bit>

#include "ffi/bindings/bindings.h"
#include "ffi/runtime/base/cleaner.h"
#include "ffi/runtime/runtime.h"

namespace jax_ext {
namespace {

using Words = std::array<uint64_t, sizeof(Heap::Message) / 8>;
using GatherWords = std::function<std::vector<Words>(const Words&)>;

std::vector<Words> GatherOnHost(HostExchange& exchange, const Words& words) {
  struct Message {
    uint64_t call;  // The heap compares requests itself, and survives a difference.
    Words words;
  };
  std::vector<Words> all;
  for (auto& theirs : exchange.AllGather(Message{0, words}, Timeout())) all.push_back(theirs.words);
  all.resize(exchange.size());
  return all;
}

Heap::AllGather OnMessages(const GatherWords& gather) {
  return [&](const Heap::Message& message) {
    std::vector<Heap::Message> messages;
    for (const Words& words : gather(std::bit_cast<Words>(message))) {
      messages.push_back(std::bit_cast<Heap::Message>(words));
    }
    return messages;
  };
}

void RendezvousOverHeap(uint64_t heap, const std::vector<int>& ordinals, bool ready,
                        const GatherWords& gather) {
  const Heap::Phase phase = ready ? Heap::kReady : Heap::kFailed;
  Runtime::Acquire()->GetHeap(heap, ordinals).Rendezvous(phase, OnMessages(gather));
}

// Returns the owner, the address on each device, and whether the heap grew.
std::tuple<Owner, std::vector<uintptr_t>, bool> AllocateSymmetric(uint64_t heap,
                                                                  const std::vector<int>& ordinals,
                                                                  size_t bytes,
                                                                  uint64_t fingerprint,
                                                                  const GatherWords& gather) {
  struct Held {
    Runtime::Token runtime = Runtime::Acquire();
    std::unique_ptr<Heap::Block> block;
  };
  auto held = std::make_shared<Held>();
  held->block =
      held->runtime->GetHeap(heap, ordinals).Allocate(bytes, fingerprint, OnMessages(gather));
  std::vector<uintptr_t> addresses;
  for (size_t at = 0; at < ordinals.size(); ++at) {
    addresses.push_back(uintptr_t(held->block->address(at)));
  }
  return {Owner{held}, addresses, held->block->in_new_segment};
}

std::pair<Owner, uintptr_t> AllocatePinned(int ordinal, size_t bytes) {
  Runtime::Token runtime = Runtime::Acquire();
  auto allocate = [&] {
    return std::shared_ptr<Memory>(
        new Memory(runtime->FindDevice(ordinal), Memory::kPinned, bytes, counters.host_bytes),
        [runtime](Memory* memory) { cleaner::Post([runtime, memory] { delete memory; }); });
  };
  std::shared_ptr<Memory> memory;
  try {
    memory = allocate();
  } catch (const OutOfMemory&) {
    cleaner::Wait(Timeout());  // Dropped arrays may be waiting for the GPU.
    memory = allocate();
  }
  return {Owner{memory}, uintptr_t(memory->data())};
}

void CopyOrZeroAt(int ordinal, uintptr_t destination, uintptr_t source, size_t bytes) {
  CopyOrZero(Runtime::Acquire()->FindDevice(ordinal), reinterpret_cast<void*>(destination),
             reinterpret_cast<void*>(source), bytes);
}

std::optional<std::pair<uintptr_t, uintptr_t>> FindPinnedAt(int ordinal, uintptr_t address,
                                                            size_t bytes) {
  auto found = FindPinned(Device(ordinal), reinterpret_cast<std::byte*>(address), bytes);
  if (!found) return std::nullopt;
  return std::pair(found->host, found->device);
}

}  // namespace

void DefineMemory(nb::module_& module) {
  module.attr("HOST") = Runtime::kHost;
  module.attr("MESSAGE_WORDS") = Words().size();
  nb::class_<HostExchange>(module, "HostExchange")
      .def(nb::init<std::string, int, int>())
      .def("seal", &HostExchange::Seal)
      .def("all_gather", GatherOnHost, WithoutGil());
  module.def("allocate_symmetric", AllocateSymmetric, WithoutGil());
  module.def("rendezvous_over_heap", RendezvousOverHeap, WithoutGil());
  module.def("allocate_pinned", AllocatePinned, WithoutGil());
  module.def("fill", CopyOrZeroAt, WithoutGil());
  module.def("find_pinned", FindPinnedAt, WithoutGil());
}

}  // namespace jax_ext
