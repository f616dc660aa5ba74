// The slices of a ragged all-to-all. The constants come from
// jax_ext/_ops/ragged_all_to_all/launch.py.
#pragma once

#include "jax_ext/comm/shared.cuh"
#include "jax_ext/comm/team.cuh"

using jax_ext::detail::BasicTeam;

// The most that divides a row, up to 16 bytes. Positions and lengths count these.
struct alignas(UNIT_BYTES) Unit {
  Word words[UNIT_BYTES / sizeof(Word)];
};

constexpr int kWarps = THREADS / 32;

struct Slice {
  // The one that `lane` of the warp holds.
  __device__ __forceinline__ Slice of_lane(int lane) const {
    return {__shfl_sync(~0u, here, lane), __shfl_sync(~0u, there, lane),
            __shfl_sync(~0u, length, lane), __shfl_sync(~0u, peer, lane)};
  }

  int64_t here, there, length;
  int peer;
};

struct RaggedProblem {
  int slices, rows_here, rows_there, row_units;
};

class Slices : RaggedProblem {
 public:
  // Each rank's `vectors` are its input offsets, send sizes, output offsets and receive sizes.
  __device__ __forceinline__ Slices(const BasicTeam& team, jax_ext::Shared<const int> vectors,
                                    RaggedProblem problem)
      : RaggedProblem(problem), team_(team), vectors_(vectors), own_(vectors.on(team.rank)) {}

  // Empty for one that lies outside the arrays, which `check` reports.
  __device__ __forceinline__ Slice operator[](int i) const {
    if (i >= slices) return {};
    const int64_t here = own(kInputOffsets, i), there = own(kOutputOffsets, i);
    const int64_t rows = own(kSendSizes, i);
    if (rows <= 0 || min(here, there) < 0 || rows > min(rows_here - here, rows_there - there)) {
      return {};
    }
    return {here * row_units, there * row_units, rows * row_units, i / (slices / RANKS)};
  }

  // All threads call it between the team's two barriers. If lax defines no result for the slices,
  // every rank's kernel gives up. jax_ext/_ops/ragged_all_to_all/reference.py has the same rules.
  __device__ __forceinline__ void check() const {
    __shared__ Arrival arrivals[THREADS];
    __shared__ unsigned found;
    unsigned cause = kNone;
    if (threadIdx.x == 0) found = kNone;
    // Each block takes a share of the arriving slices, and holds all later ones against it.
    const int share = min((slices + gridDim.x - 1) / gridDim.x, THREADS);
    for (int first = blockIdx.x * share; first < slices; first += gridDim.x * share) {
      const int count = min(share, slices - first);
      for (int start = first; start < slices; start += THREADS) {
        const int i = start + threadIdx.x;
        const Arrival mine = arriving(i);
        if (start == first) {
          __syncthreads();
          arrivals[threadIdx.x] = mine;
          __syncthreads();
          if (threadIdx.x < count) cause = min(cause, own_fault(i, mine.rows));
        }
        for (int j = min(count, i - first) - 1; mine.rows > 0 && j >= 0; --j) {
          if (mine.overlaps(arrivals[j]))
            cause = min(cause, unsigned{FaultMessage::kSlicesOverlap});
        }
      }
    }
    if (!__syncthreads_or(cause != kNone)) return;
    atomicMin(&found, cause);
    __syncthreads();
    team_.fail(found);
  }

 private:
  using FaultMessage = jax_ext::detail::FaultMessage;
  enum Vector { kInputOffsets, kSendSizes, kOutputOffsets, kReceiveSizes };
  static constexpr unsigned kNone = ~0u;

  struct alignas(8) Arrival {
    __device__ __forceinline__ bool overlaps(Arrival other) const {
      return other.rows > 0 && (start < other.start ? unsigned(other.start) - start < rows
                                                    : unsigned(start) - other.start < other.rows);
    }

    int start, rows;
  };

  __device__ __forceinline__ int own(Vector vector, int i) const {
    return __ldg(own_ + vector * slices + i);
  }

  __device__ __forceinline__ Arrival arriving(int i) const {
    if (i >= slices) return {};
    const int each = slices / RANKS;
    const int* theirs = vectors_.on(i / each) + team_.rank * each + i % each;
    return {theirs[kOutputOffsets * slices], theirs[kSendSizes * slices]};
  }

  __device__ __forceinline__ unsigned own_fault(int i, int arriving_rows) const {
    if (own(kSendSizes, i) && !(*this)[i].length) return FaultMessage::kSliceOutOfBounds;
    return own(kReceiveSizes, i) == arriving_rows ? kNone : FaultMessage::kOtherReceiveSizes;
  }

  const BasicTeam& team_;
  jax_ext::Shared<const int> vectors_;
  const int* own_;
};

// Calls `use(lane)` for each lane on which `wanted` holds, in order.
template <typename Use>
__device__ __forceinline__ void for_lanes(bool wanted, Use use) {
  for (unsigned lanes = __ballot_sync(~0u, wanted); lanes; lanes &= lanes - 1)
    use(__ffs(lanes) - 1);
}
