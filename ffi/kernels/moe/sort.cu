// A stable counting sort of the router's choices by expert. Those of no expert come last.
// Each warp takes a range of choices.
#include "jax_ext/gemm/scheduler/table.cuh"
#include "jax_ext/sm90/shared_memory.cuh"

using namespace jax_ext;
using namespace jax_ext::gemm;

constexpr int kBuckets = EXPERTS + 1, kThreads = 32 * WARPS;

struct Choices {
  // The whole warp calls `use(choice, bucket)`, with kBuckets for the choices that do not exist.
  __device__ void for_each(int block, auto use) const {
    const unsigned first = (block * WARPS + threadIdx.x / 32) * of_warp;
    for (unsigned start = first; start < min(first + of_warp, count); start += 32) {
      const unsigned choice = start + threadIdx.x % 32;
      use(choice, choice < count ? min(unsigned(__ldg(experts + choice)), EXPERTS) : kBuckets);
    }
  }

  const int* experts;
  unsigned count, of_warp;
  int blocks;
};

// A first launch, if there are several blocks.
extern "C" __global__ void __launch_bounds__(kThreads)
    jax_ext_count_choices(const Choices choices, int* counts) {
  __shared__ int sizes[kBuckets];
  for (int i = threadIdx.x; i < kBuckets; i += kThreads) sizes[i] = 0;
  __syncthreads();
  choices.for_each(blockIdx.x, [&](int, int bucket) {
    if (bucket < kBuckets) atomicAdd(sizes + bucket, 1);
  });
  __syncthreads();
  for (int i = threadIdx.x; i < kBuckets; i += kThreads)
    counts[blockIdx.x * kBuckets + i] = sizes[i];
}

struct Counters {
  int of_warp[WARPS][kBuckets];  // First its choices, and then the row of its next one.
  int all[kBuckets], before_block[kBuckets];
};

#if TABLES
struct Tables {
  TableRequest requests[TABLES];
};
#else
using Tables = int;
#endif

// After the blocks that sort comes one for each table. That saves the products a launch each.
extern "C" __global__ void __launch_bounds__(kThreads)
    jax_ext_sort_choices(const Choices choices, const int* __restrict__ counts, int* choice_of_row,
                         int* row_of_choice, int* sizes, const __grid_constant__ Tables tables) {
  auto& counters = dynamic_shared<Counters>();
  int* const own = counters.of_warp[threadIdx.x / 32];
  const int block = blockIdx.x;
  for (int i = threadIdx.x; i < sizeof(Counters) / sizeof(int); i += kThreads) {
    reinterpret_cast<int*>(&counters)[i] = 0;
  }
  __syncthreads();
  choices.for_each(counts ? block : 0, [&](int, int bucket) {
    if (bucket < kBuckets) atomicAdd(own + bucket, 1);
    if (bucket < kBuckets && !counts) atomicAdd(counters.all + bucket, 1);
  });
#pragma unroll 8
  for (int i = threadIdx.x; i < (counts ? choices.blocks * kBuckets : 0); i += kThreads) {
    atomicAdd(counters.all + i % kBuckets, counts[i]);
    if (i / kBuckets < block) atomicAdd(counters.before_block + i % kBuckets, counts[i]);
  }
  __syncthreads();
#if TABLES
  if (const int table = block - choices.blocks; table >= 0) {
    return tables.requests[table].write(0, [&](int expert) { return counters.all[expert]; });
  }
#endif

  for (int first = 0, end = 0; first < kBuckets; first += kThreads) {
    const int bucket = first + threadIdx.x, size = bucket < kBuckets ? counters.all[bucket] : 0;
    const Sums sums = running_sum(size);
    if (bucket < EXPERTS && block == 0) sizes[bucket] = size;
    if (bucket < kBuckets) {
      int row = end + sums.through_mine - size + counters.before_block[bucket];
#pragma unroll
      for (auto& of_warp : counters.of_warp) {
        const int count = of_warp[bucket];
        of_warp[bucket] = row, row += count;
      }
    }
    end += sums.all;
  }
  __syncthreads();
  choices.for_each(block, [&](int choice, int bucket) {
    const unsigned alike = __match_any_sync(~0u, bucket), lane = threadIdx.x % 32;
    const int row = bucket < kBuckets ? own[bucket] + __popc(alike & (1u << lane) - 1) : 0;
    __syncwarp();
    if (bucket < kBuckets) {
      if (alike >> lane == 1) own[bucket] = row + 1;
      choice_of_row[row] = choice, row_of_choice[choice] = bucket < EXPERTS ? row : -1;
    }
    __syncwarp();
  });
}
