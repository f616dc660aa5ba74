// One rank's side of a group of devices that run a collective kernel together.
#pragma once

#include <memory>
#include <mutex>

#include "ffi/runtime/device.h"
#include "ffi/runtime/host_exchange.h"
#include "ffi/runtime/nccl.h"
#include "ffi/runtime/windows.h"

namespace jax_ext {

// XLA may destroy a communicator between runs, and NCCL then frees what was made from it. So a
// team is looked up by the live communicator on every run, and its destructor never calls NCCL.
class Team final : private Peers {
 public:
  // The first call for a communicator is collective. `nccl_version` is that of the headers the
  // kernel was compiled with, which fixes the layout of its ncclDevComm.
  static std::shared_ptr<Team> Get(const Device& device, nccl::Comm comm, int nccl_version);

  Team(const Device& device, nccl::Comm comm, const nccl::Properties& properties, int nccl_version);
  ~Team();

  // Runs `launch`, which must put one kernel on `stream`. `call` identifies it among the ranks.
  // If it throws, the other ranks get an error too.
  void Run(uint64_t call, cuda::Stream stream, const std::function<void(Peers&)>& launch);

 private:
  struct alignas(16) KernelMetadata {
    TeamHeader header;
    std::byte device_comm[1008];
  };

  std::span<const std::byte> Metadata() const override;
  SharedLayout Share(void* buffer) override;

  WindowTable::Backend WindowBackend();
  Window Register(const Allocation& allocation);

  nccl::Comm comm_;
  uint64_t comm_hash_;
  int clock_kilohertz_;
  KernelMetadata metadata_{};
  HostExchange exchange_;
  WindowTable windows_;

  std::mutex mutex_;
  uint64_t call_ = 0;
  std::chrono::duration<double> timeout_{};
  cuda::Stream last_stream_ = nullptr;
  cuda::Event last_launch_ = nullptr;
};

}  // namespace jax_ext
