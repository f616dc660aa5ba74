// The NCCL windows through which a team's ranks reach each other's buffers.
#pragma once

#include <array>
#include <functional>
#include <vector>

#include "ffi/core/packer.h"
#include "ffi/runtime/nccl/headers.h"

namespace jax_ext {

struct Allocation {
  std::byte* base;
  size_t size;
  uint64_t id;  // Tells apart allocations that had the same address at different times.

  bool operator==(const Allocation&) const = default;
};

struct Window {
  ncclWindow_t handle;
  std::vector<std::byte*> bases;  // The allocation each rank gave, if it is mapped here.
};

// `layout` is the page that has the rank.
void SetPlace(SharedLayout& layout, int rank, const Window& window, uint64_t offset);

// Whether the buffer is at one place in one window on all ranks, as a multimem address requires.
bool IsSymmetric(const SharedLayout& layout, int ranks);

// Registration is collective, but each rank's allocator places buffers on its own. So ranks trade
// places on every run: all register if any must, and each learns the others' offsets.
class WindowTable {
 public:
  // Past this many windows the table starts again, so an allocator that frees cannot leak them.
  static constexpr size_t kCapacity = 32;

  struct Place {
    int64_t window;  // The one that holds a rank's buffer, or a negative number.
    uint64_t offset;

    bool operator==(const Place&) const = default;
  };
  using Places = std::array<Place, kMaxRanks>;

  struct Backend {
    std::function<Places(Place)> all_gather;
    // The allocation is empty on a rank that only joins in, to spare the windows' space.
    std::function<Window(const Allocation&)> register_window;
    std::function<void(const Window&)> deregister_window;
  };

  WindowTable(int size, Backend backend) : size_(size), backend_(std::move(backend)) {}

  // Call between runs, since it invalidates what Share returned. All ranks trim alike,
  // because their tables have the same length.
  void Trim();
  void Clear();

  SharedLayout Share(const Allocation& allocation, void* buffer);

 private:
  struct Entry {
    Allocation mine;
    Window window;
  };

  int size_;
  Backend backend_;
  std::vector<Entry> entries_;
};

}  // namespace jax_ext
