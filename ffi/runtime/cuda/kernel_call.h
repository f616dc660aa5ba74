// A call of a kernel, read from the attributes in docs/design/program-format.md.
#pragma once

#include <optional>

#include "ffi/runtime/cuda/device.h"

namespace jax_ext {

class Attributes {
 public:
  virtual bool Has(std::string_view name) const = 0;
  virtual int64_t Integer(std::string_view name) const = 0;
  virtual std::string_view Text(std::string_view name) const = 0;
  virtual std::span<const int64_t> Words(std::string_view name) const = 0;

 protected:
  ~Attributes() = default;
};

// One run's addresses of a call's operands, then of its results.
using Buffers = std::span<void* const>;

// What a kernel has declared. All zeros if it does not use GIN.
struct GinNeeds {
  int contexts = 0, signals = 0, counters = 0, barriers = 0;
  bool rail_only = false;
  bool has_links = false;  // It is a built-in collective, whose needs follow from LinkLayout.

  constexpr bool is_declared() const { return contexts; }
  auto operator<=>(const GinNeeds&) const = default;
};

class KernelCall {
 public:
  // A shared buffer that the staged route would move.
  struct Staged {
    size_t buffer, bytes;
    bool is_read, is_written;  // By the kernel, and for whoever takes its results.
  };

  struct Collective {
    std::vector<int64_t> groups;
    int64_t group_size;
    uint64_t fingerprint;
    int nccl_version;
    std::vector<int64_t> host_call;
    std::vector<int64_t> symmetric;       // The shared buffers that must lie in a symmetric heap.
    std::vector<int64_t> switch_call;     // As `host_call`, for a communicator with multimem.
    std::vector<int64_t> needs_multimem;  // Shared buffers.
    bool shares_buffers;
    bool uses_multimem = true, uses_peer_atomics = false;
    bool is_wide = false;  // It never takes the device route, and has a communicator for such.
    bool only_host = false;
    GinNeeds gin{};
    size_t receive_bytes = 0;  // Of each of its two receive buffers.
    std::vector<Staged> staged{};
    std::vector<int64_t> processes{};  // As `groups`, but no process's devices are split.
    int64_t process_size = 0;
    bool can_stage = true;  // Format 1 did not store its buffers' sizes.
  };

  explicit KernelCall(const Attributes& attributes);

  void CheckCount(Buffers buffers) const;

  // Also checks that the launch fits the kernel.
  const LoadedKernel& Load(Device& device) const;
  // Another kernel of the same cubin.
  const LoadedKernel& LoadSibling(Device& device, std::string_view symbol) const;
  void Launch(Device& device, Buffers buffers, CUstream stream, Peers* peers) const;

  std::string name;
  LaunchShape shape;
  std::vector<Parameter> parameters;
  std::optional<Collective> collective;

 private:
  void ReadStaging(std::span<const int64_t> gin, std::span<const int64_t> staged);

  std::string digest_, symbol_;
  std::shared_ptr<const std::string> cubin_;
  int64_t capability_;
  size_t buffer_count_;
  std::vector<std::pair<size_t, size_t>> zeroed_;  // Buffers, each with its bytes.
};

}  // namespace jax_ext
