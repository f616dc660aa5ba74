// all_gather(x) @ w. Its constants come from jax_ext/_ops/collective_matmul/launch.py.
//
// The warps beside the producer push x into every rank's `gathered`. The product starts on x
// itself, and takes the other shards in the order in which they arrive. A shard travels in K chunks
// of columns, so that its tiles can start on the first.
#define JAX_EXT_MBARRIER_GRACE_S 3

#include "jax_ext/comm/packets.cuh"
#include "jax_ext/comm/progress.cuh"
#include "jax_ext/comm/shared.cuh"
#include "jax_ext/gemm/dense.cuh"

using namespace jax_ext;
using namespace jax_ext::gemm;
using detail::BasicTeam;
using Progress = detail::Progress<RANKS>;
using Storage = GemmStorage<Config, NoControl>;

constexpr int kSenders = 3, kProducerRegisters = 56, kPacketsInFlight = 8;
constexpr int kPanelPackets = kRowBytes / sizeof(Packet);

struct Problem {
  DenseTiles tiles;  // One batch a shard, in the order of arrival.
  int rows, row_packets;
  int k_chunks, chunk_steps;
};

struct Tiles : DenseTiles {
  // Its batch is the rank whose shard it is.
  __device__ __forceinline__ Tile operator[](int index) const {
    const Tile tile = corner(schedule[index]);
    return {(rank + tile.batch) % RANKS, tile.row, tile.column};
  }

  int rank;
};

// These lines leave L2 first, and so do not push out the product's operands.
__device__ __forceinline__ void stream_if(bool wanted, Packet* address, Packet packet) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %3, 0; @p st.global.cs.v2.u64 [%0], {%1, %2}; }"
               :
               : "l"(address), "l"(packet.low), "l"(packet.high), "r"(int(wanted))
               : "memory");
}

// All sending warps of all blocks share each K chunk.
__device__ __forceinline__ void send_k_chunk(const Problem& problem, const Packet* from, Packet* to,
                                             int k_chunk, int sender) {
  const int left = k_chunk * problem.chunk_steps * kPanelPackets;
  const unsigned width = min(problem.chunk_steps * kPanelPackets, problem.row_packets - left);
  const unsigned packets = problem.rows * width;
  const unsigned warp = sender * gridDim.x + blockIdx.x, warps = kSenders * gridDim.x;
  constexpr int kSpan = 32 * kPacketsInFlight;
#pragma unroll 1
  for (unsigned first = warp * kSpan + threadIdx.x % 32; first < packets; first += warps * kSpan) {
    auto offset = [&](unsigned i) { return left + i + i / width * (problem.row_packets - width); };
    Packet parts[kPacketsInFlight];
#pragma unroll
    for (int item = 0; item < kPacketsInFlight; ++item) {
      const unsigned i = first + 32 * item;
      parts[item] = load_if(i < packets, from + offset(i));
    }
#pragma unroll
    for (int item = 0; item < kPacketsInFlight; ++item) {
      const unsigned i = first + 32 * item;
      stream_if(i < packets, to + offset(i), parts[item]);
    }
  }
  __syncwarp();
}

// Each rank sends first to the one that needs it first, so every link has one sender at a time.
// With KEEP_ROWS the last turn is the rank's own, which only the caller reads.
__device__ __forceinline__ void send(const BasicTeam& team, const Problem& problem, const Packet* x,
                                     Shared<Packet> gathered, int sender) {
#pragma unroll 1
  for (int turn = 1; turn < RANKS + KEEP_ROWS; ++turn) {
    const int peer = (team.rank + RANKS - turn) % RANKS;
    Packet* to = gathered.on(peer) + size_t(team.rank) * problem.rows * problem.row_packets;
#pragma unroll 1
    for (int k_chunk = 0; k_chunk < problem.k_chunks; ++k_chunk) {
      send_k_chunk(problem, x, to, k_chunk, sender);
      if (peer != team.rank && threadIdx.x % 32 == 0) {
        Progress(team).arrive(peer, k_chunk, kSenders * gridDim.x);
      }
    }
  }
}

__device__ __forceinline__ void produce(Storage& storage, const BasicTeam& team,
                                        const Problem& problem, const TensorMap& x,
                                        const TensorMap& gathered, const TensorMap& w) {
  Producer<Config> producer(storage.pipeline());
  const Tiles tiles{problem.tiles, team.rank};
  int whole = team.rank;  // The latest shard that is known to be here.
  for (int i = tiles.first(); i < tiles.schedule.count(); i += tiles.stride()) {
    const Tile tile = tiles[i];
    const bool local = tile.batch == team.rank;
#pragma unroll 1
    for (int step = 0, k_chunk = 0; step < tiles.steps; ++step) {
      if (tile.batch != whole && step == k_chunk * problem.chunk_steps) {
        Progress(team).await(tile.batch, k_chunk++, 1);
        asm volatile("fence.proxy.async.global;" ::: "memory");
      }
      producer.load_step(tiles.step_bytes,
                         {local ? x : gathered, local ? 0 : tile.batch, tile.row, step * kPanel},
                         {w, 0, tile.column, step * kPanel});
    }
    whole = tile.batch;
  }
  producer.drain();
}

extern "C" __global__ void __launch_bounds__(kThreads, 1)
    jax_ext_all_gather_matmul(const __grid_constant__ BasicTeam team,
                              const __grid_constant__ TensorMap x_map,
                              const __grid_constant__ TensorMap gathered_map,
                              const __grid_constant__ TensorMap w,
                              const __grid_constant__ TensorMap out, const Packet* x,
                              Shared<Packet> gathered, const __grid_constant__ Problem problem) {
  Storage& storage = dynamic_shared<Storage>();
  // No barrier ends the kernel: it lasts until every write of its peers has been awaited.
  team.sync_relaxed();
  take_roles<Config, kProducerRegisters>(
      storage.barriers, [&] { tma_prefetch(x_map), tma_prefetch(w), tma_prefetch(out); },
      [&](int warp) JAX_EXT_INLINE {
        if (warp > 0) return send(team, problem, x, gathered, warp - 1);
        if (threadIdx.x % 32 == 0) produce(storage, team, problem, x_map, gathered_map, w);
        Progress(team).finish(problem.k_chunks);
      },
      [&](int warp) JAX_EXT_INLINE {
        multiply_tiles(storage, Tiles{problem.tiles, team.rank}, problem.tiles.steps, warp,
                       LocalResult{out});
      });
}
