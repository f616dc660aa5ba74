#include "ffi/runtime/team.h"

#include <cstdlib>

namespace jax_ext {
namespace {

using cuda::driver;

std::chrono::duration<double> Timeout() {
  const char* text = std::getenv("JAX_EXT_TIMEOUT_S");
  if (!text) return std::chrono::seconds(600);
  char* end;
  double seconds = std::strtod(text, &end);
  if (*end || !(seconds > 0 && seconds <= 1e9)) {
    Fail("JAX_EXT_TIMEOUT_S is '", text, "'; set it to a number of seconds above 0, up to 1e9");
  }
  return std::chrono::duration<double>(seconds);
}

std::string Dotted(int version) {
  return std::to_string(version / 10000) + "." + std::to_string(version / 100 % 100) + "." +
         std::to_string(version % 100);
}

// An older NCCL would misread the structs, so its version is checked before it sees one.
nccl::Properties QueryProperties(nccl::Comm comm, int nccl_version) {
  int loaded;
  nccl::Check(comm, nccl::api().version, &loaded);
  if (loaded < nccl_version) {
    Fail("the kernel was compiled for NCCL ", Dotted(nccl_version), ", but NCCL ", Dotted(loaded),
         " is loaded; upgrade nvidia-nccl-cu13, and check LD_LIBRARY_PATH");
  }
  nccl::Properties properties;
  nccl::Check(comm, nccl::api().properties, comm, &properties);
  if (!properties.device_api || properties.lsa_teams != 1 || properties.ranks > kMaxRanks) {
    Fail("NCCL's device API cannot reach all ", properties.ranks, " ranks of the group. It needs ",
         "up to ", kMaxRanks, " GPUs on one host, with peer access and without NCCL_WIN_ENABLE=0 ",
         "or NCCL_CUMEM_ENABLE=0; use jax.lax's collective for this axis");
  }
  return properties;
}

}  // namespace

std::shared_ptr<Team> Team::Get(const Device& device, nccl::Comm comm, int nccl_version) {
  static std::mutex mutex;
  // Never destroyed: XLA's threads may still launch while the process exits.
  static auto& teams = *new std::map<std::pair<nccl::Comm, int>, std::shared_ptr<Team>>;

  nccl::Properties properties = QueryProperties(comm, nccl_version);
  {
    std::lock_guard lock(mutex);
    // The hash tells a new communicator from a destroyed one that had the same address.
    const auto& team = teams[{comm, nccl_version}];
    if (team && team->comm_hash_ == properties.hash) return team;
  }
  // This waits for the other ranks, which may be threads here, so no lock is held. XLA gives a
  // communicator to one run at a time, so no other thread builds the same team.
  auto team = std::make_shared<Team>(device, comm, properties, nccl_version);
  std::lock_guard lock(mutex);
  return teams[{comm, nccl_version}] = team;
}

Team::Team(const Device& device, nccl::Comm comm, const nccl::Properties& properties,
           int nccl_version)
    : comm_(comm),
      comm_hash_(properties.hash),
      clock_kilohertz_(device.Attribute(cuda::kDeviceClockKilohertz)),
      exchange_("/jax_ext-" + std::to_string(properties.hash) + "-" + std::to_string(nccl_version),
                properties.rank, properties.ranks),
      windows_(properties.rank, properties.ranks, WindowBackend()) {
  metadata_.header = {properties.rank, properties.ranks, 0};
  nccl::Requirements requirements;
  requirements.version = nccl_version;
  requirements.lsa_barriers = kTeamBarriers;
  nccl::Check(comm, nccl::api().create_device_comm, comm, &requirements, metadata_.device_comm);
  // That call returns only when every rank has made it, and so has opened its exchange.
  if (!exchange_.Seal()) {
    Fail("the ranks of the group do not share /dev/shm; give their containers one IPC namespace");
  }
  cuda::Check(driver().create_event, &last_launch_, cuda::kEventWithoutTiming);
}

Team::~Team() { driver().destroy_event(last_launch_); }

void Team::Run(uint64_t call, cuda::Stream stream, const std::function<void(Peers&)>& launch) {
  std::lock_guard lock(mutex_);
  try {
    call_ = call;
    timeout_ = Timeout();
    metadata_.header.timeout_cycles = timeout_.count() * clock_kilohertz_ * 1000;
    windows_.Trim();
    // A team's kernels share its barriers, so they must not overlap, whatever their streams.
    if (stream != last_stream_) cuda::Check(driver().wait_event, stream, last_launch_, 0);
    launch(*this);
    cuda::Check(driver().record_event, last_launch_, stream);
    last_stream_ = stream;
    // Stay until all have launched. This thread's next driver call might hold a lock while it
    // waits for our kernel, and so stop another thread's launch, which that kernel waits for.
    exchange_.AllGather({call, 0, 0}, timeout_);
  } catch (...) {
    exchange_.Abandon();
    throw;
  }
}

std::span<const std::byte> Team::Metadata() const {
  return std::as_bytes(std::span(&metadata_, 1));
}

SharedLayout Team::Share(void* buffer) {
  void* base;
  size_t size;
  uint64_t id;
  cuda::Check(driver().address_range, &base, &size, buffer);
  cuda::Check(driver().pointer_attribute, &id, cuda::kPointerBufferId, buffer);
  return windows_.Share({static_cast<std::byte*>(base), size, id}, buffer);
}

WindowTable::Backend Team::WindowBackend() {
  return {
      .all_gather =
          [this](int64_t window, uint64_t offset) {
            return exchange_.AllGather({call_, window, offset}, timeout_);
          },
      .register_window = [this](const Allocation& allocation) { return Register(allocation); },
      .deregister_window =
          [this](const Window& window) {
            cuda::Check(driver().synchronize_event, last_launch_);
            nccl::Check(comm_, nccl::api().deregister_window, comm_, window.handle);
          },
  };
}

Window Team::Register(const Allocation& allocation) {
  // Without the symmetric flag, which would promise NCCL's own collectives equal offsets.
  constexpr int kFlags = 0;
  Window window{};
  nccl::Check(comm_, nccl::api().register_window, comm_, allocation.base, allocation.size,
              &window.handle, kFlags);
  if (!window.handle) Fail("NCCL registered no window; check NCCL_WIN_ENABLE");
  for (int peer = 0; peer < metadata_.header.size; ++peer) {
    void* base;
    nccl::Check(comm_, nccl::api().peer_pointer, window.handle, 0, peer, &base);
    window.bases[peer] = static_cast<std::byte*>(base);
  }
  return window;
}

}  // namespace jax_ext
