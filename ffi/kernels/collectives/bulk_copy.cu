// Copies by TMA, for a call beside other work: one thread a block keeps far more bytes in flight
// than a multiprocessor's registers hold, so few blocks fill the link.
#include "copy.cuh"
#include "jax_ext/sm90/tma.cuh"

using namespace jax_ext;

// The other stages are being stored.
constexpr unsigned kLoadsAhead = STAGES / 2;

struct Storage {
  Packet stages[STAGES][STAGE_PACKETS];
  Mbarrier full[STAGES];
  struct {
    Packet* targets[kLanes / kLoads];
    unsigned bytes;
  } of_stage[STAGES];
};

class Relay {
 public:
  __device__ __forceinline__ Relay() : storage_(dynamic_shared<Storage>()) {
    for (Mbarrier& barrier : storage_.full) barrier.init_unfenced(1);
    Mbarrier::fence_init();
  }

  // From the first of the lanes to all of them.
  __device__ __forceinline__ void copy(const Lane* lanes, size_t first, unsigned packets) {
    if (loaded_ - stored_ == kLoadsAhead) store_next();
    tma_store_wait_read<STAGES - kLoadsAhead>();
    const unsigned stage = loaded_++ % STAGES, bytes = packets * sizeof(Packet);
    auto& [targets, size] = storage_.of_stage[stage];
    size = bytes;
#pragma unroll
    for (int lane = 0; lane < kLanes / kLoads; ++lane) targets[lane] = lanes[lane].target + first;
    storage_.full[stage].arrive_expecting(bytes);
    asm volatile(
        "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint "
        "[%0], [%1], %2, [%3], %4;" ::"r"(shared_address(storage_.stages[stage])),
        "l"(lanes[0].source + first), "r"(bytes), "r"(storage_.full[stage].address()), "l"(policy_)
        : "memory");
  }

  __device__ __forceinline__ void finish() {
    while (stored_ != loaded_) store_next();
    tma_store_wait();
  }

 private:
  __device__ __forceinline__ void store_next() {
    const unsigned stage = stored_ % STAGES;
    storage_.full[stage].wait(stored_++ / STAGES % 2);
    for (Packet* target : storage_.of_stage[stage].targets) {
      asm volatile(
          "cp.async.bulk.global.shared::cta.bulk_group.L2::cache_hint [%0], [%1], %2, %3;" ::"l"(
              target),
          "r"(shared_address(storage_.stages[stage])), "r"(storage_.of_stage[stage].bytes),
          "l"(policy_)
          : "memory");
    }
    tma_store_commit();
  }

  Storage& storage_;
  // These lines leave L2 first, and so do not push out the operands of the work beside them.
  const uint64_t policy_ = detail::cache_policy<Evict::kFirst>();
  unsigned loaded_ = 0, stored_ = 0;
};

__device__ __forceinline__ void send(const Leaves& leaves, const Routes& routes, int rank) {
  Relay relay;
#pragma unroll 1
  for (const Leaf& leaf : leaves.at) {
    Lane lanes[kLanes];
#pragma unroll
    for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = {leaf, routes, rank, lane};
#pragma unroll 1
    for (size_t first = blockIdx.x * STAGE_PACKETS; first < leaf.packets;
         first += gridDim.x * STAGE_PACKETS) {
#pragma unroll
      for (int lane = 0; lane < kLoads; ++lane) {
        relay.copy(lanes + lane, first, min(size_t(STAGE_PACKETS), leaf.packets - first));
      }
    }
  }
  relay.finish();
}

extern "C" __global__ void __launch_bounds__(THREADS)
    KERNEL(const __grid_constant__ BasicTeam team, const __grid_constant__ Leaves leaves,
           const __grid_constant__ Routes routes) {
  team.sync();
  if (threadIdx.x < 32 && elect_one() && routes.to(0, team.rank) >= 0) {
    send(leaves, routes, team.rank);
  }
  __syncwarp();
  clear_unwritten(leaves, routes, team.rank);
  team.sync();
}
