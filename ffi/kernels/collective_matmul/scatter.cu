// psum_scatter(x @ w). Its constants come from jax_ext/_ops/collective_matmul/launch.py.
//
// Every rank multiplies the same tiles in the same blocks and order, and stores each into its
// owner's inbox. Beside the producer, one warp announces those tiles, and two add up the ones that
// this rank owns, in rank order, as they complete. So the tensor cores never wait for a peer.
#include "jax_ext/comm/packets.cuh"
#include "jax_ext/comm/progress.cuh"
#include "jax_ext/comm/reduction.cuh"
#include "jax_ext/comm/shared.cuh"
#include "jax_ext/gemm/dense.cuh"

using namespace jax_ext;
using namespace jax_ext::gemm;
using detail::BasicTeam;
using Progress = detail::Progress<RANKS>;

constexpr int kAdders = 2, kProducerRegisters = 56, kPacketsInFlight = 8;
// The rows that a warp adds at a time. Few, so that all warps share the last wave's.
constexpr int kStripRows = 4;
constexpr int kPacketColumns = sizeof(Packet) / sizeof(OUT);

struct Control {
  unsigned written[4 * kConsumers];  // One more than the index of each warp's last tile.
  unsigned claimed_strips;
};
using Storage = GemmStorage<Config, Control>;

struct Problem : DenseTiles {
  int rows, row_packets;  // Of one rank's result.

  __device__ __forceinline__ InterleavedSchedule order() const { return {schedule, RANKS}; }
  // Its batch is its owner.
  __device__ __forceinline__ Tile operator[](int index) const { return corner(order()[index]); }
};

struct Inboxes {
  static constexpr bool kReports = true;

  __device__ __forceinline__ const TensorMap& map(Tile tile) const { return maps[tile.batch]; }
  __device__ __forceinline__ int batch(Tile) const { return rank; }

  // A fence for the whole system would stall this warp's products, so `announce` has it.
  __device__ __forceinline__ void report(int index) const {
    if (threadIdx.x % 32 == 0) {
      tma_store_wait();
      asm volatile("fence.proxy.async.global;" ::: "memory");
      asm volatile("st.release.cta.shared.u32 [%0], %1;" ::"r"(shared_address(written)),
                   "r"(index + 1)
                   : "memory");
    }
    __syncwarp();
  }

  const TensorMap* maps;
  unsigned* written;
  int rank;
};

// The maps lie side by side. Each needs its fence once, and not for every tile.
__device__ __forceinline__ const TensorMap* every_map(SharedTensorMap maps) {
  if (threadIdx.x % 32 == 0) {
#pragma unroll
    for (int rank = 1; rank < RANKS; ++rank) maps.on(rank);
  }
  return &maps.on(0);
}

__device__ __forceinline__ void produce(Storage& storage, const Problem& problem,
                                        const TensorMap& x, const TensorMap& w) {
  Producer<Config> producer(storage.pipeline());
  for (int i = problem.first(); i < problem.schedule.count(); i += problem.stride()) {
    const Tile tile = problem[i];
#pragma unroll 1
    for (int step = 0; step < problem.steps; ++step) {
      producer.load_step(problem.step_bytes, {x, tile.batch, tile.row, step * kPanel},
                         {w, 0, tile.column, step * kPanel});
    }
  }
  producer.drain();
}

// The consumers wait for nothing but the producer, whose waits are bounded.
__device__ __forceinline__ void announce(const Control& control, const BasicTeam& team,
                                         const Problem& problem) {
  const int lane = threadIdx.x % 32;
  for (int i = problem.first(); i < problem.schedule.count(); i += problem.stride()) {
    for (unsigned seen;; __nanosleep(500)) {
      asm volatile("ld.acquire.cta.shared.u32 %0, [%1];"
                   : "=r"(seen)
                   : "r"(shared_address(&control.written[lane % (4 * kConsumers)]))
                   : "memory");
      if (__all_sync(~0u, seen > i)) break;
    }
    __syncwarp();
    if (lane == 0) Progress(team).set(problem.order()[i].batch, blockIdx.x, i + 1);
  }
}

__device__ __forceinline__ void add_strip(const Problem& problem, const Packet* inbox, Packet* y,
                                          int top, int left) {
  constexpr int kAcross = TILE_N / kPacketColumns, kItems = kPacketsInFlight / RANKS;
  const unsigned shard = problem.rows * problem.row_packets;
  const int end = min(kStripRows, problem.rows - top) * kAcross;
#pragma unroll 1
  for (int first = threadIdx.x % 32; first < end; first += 32 * kItems) {
    auto offset = [&](int i) {
      return (top + i / kAcross) * problem.row_packets + left + i % kAcross;
    };
    auto inside = [&](int i) { return i < end && left + i % kAcross < problem.row_packets; };
    Packet parts[kItems][RANKS];
#pragma unroll
    for (int item = 0; item < kItems; ++item) {
      const int i = first + 32 * item;
      const Packet* term = inbox + offset(i);
#pragma unroll
      for (int rank = 0; rank < RANKS; ++rank, term += shard) {
        parts[item][rank] = load_if(inside(i), term);
      }
    }
#pragma unroll
    for (int item = 0; item < kItems; ++item) {
      const int i = first + 32 * item;
      store_if(inside(i), y + offset(i), reduce(parts[item]));
    }
  }
}

// Strips are dealt to the blocks in turn, and a block's warps claim its own. Consumers join in when
// they have finished. Tiles at an edge overlap, but write the same bits there.
__device__ __forceinline__ void add(Control& control, const BasicTeam& team, const Problem& problem,
                                    const Packet* inbox, Packet* y) {
  constexpr int kStrips = TILE_M / kStripRows;
  const int lane = threadIdx.x % 32;
  const unsigned strips = problem.schedule.count() / RANKS * kClusterBlocks * kStrips;
  auto claim = [&] {
    const unsigned claimed = lane == 0 ? atomicAdd(&control.claimed_strips, 1) : 0;
    return __shfl_sync(~0u, claimed, 0) * gridDim.x + blockIdx.x;
  };
#pragma unroll 1
  for (unsigned strip; (strip = claim()) < strips;) {
    const unsigned index = problem.order().index_of(team.rank, strip / kStrips / kClusterBlocks);
    const unsigned coord = strip / kStrips % kClusterBlocks;
    const int block = index % problem.stride() * kClusterBlocks + coord;
    if (lane < RANKS) Progress(team).await(lane, block, index + 1);
    __syncwarp();
    const Tile tile = problem.corner(problem.order()[index], ClusterCoord<Config>(coord));
    add_strip(problem, inbox, y, tile.row + strip % kStrips * kStripRows,
              tile.column / kPacketColumns);
  }
  sync_consumers<32 * kAdders + 128 * kConsumers>(1);
  if (threadIdx.x < 32) Progress(team).finish(gridDim.x);
}

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    jax_ext_matmul_psum_scatter(const __grid_constant__ BasicTeam team,
                                const __grid_constant__ TensorMap x,
                                const __grid_constant__ TensorMap w, SharedTensorMap inboxes,
                                const Packet* inbox, Packet* y,
                                const __grid_constant__ Problem problem) {
  Storage& storage = dynamic_shared<Storage>();
  if (threadIdx.x == 0) storage.control = {};
  // No barrier ends the kernel: it lasts until every write of its peers has been awaited.
  team.sync_relaxed();
  take_roles<Config, kProducerRegisters>(
      storage.barriers, [&] { tma_prefetch(x), tma_prefetch(w); },
      [&](int warp) JAX_EXT_INLINE {
        if (warp >= 2) return add(storage.control, team, problem, inbox, y);
        if (warp == 1) return announce(storage.control, team, problem);
        if (threadIdx.x % 32 == 0) produce(storage, problem, x, w);
      },
      [&](int warp) JAX_EXT_INLINE {
        multiply_tiles(storage, problem, problem.steps, warp,
                       Inboxes{every_map(inboxes), &storage.control.written[warp], team.rank});
        add(storage.control, team, problem, inbox, y);
      });
}
