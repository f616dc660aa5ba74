// Adds a residual to rows, and normalises them. The constants come from
// jax_ext/_ops/psum_rms_norm/launch.py.
//
// A row has ROW_PACKETS packets of T. A block takes a batch of rows at once, or with PARTS above 1
// a cluster shares one. Squares are summed by stripes of 32 packets, and in the same order however
// the rows are divided. So a row's result does not depend on the other rows, nor on the algorithm.
#pragma once

#include "jax_ext/comm/packets.cuh"
#include "jax_ext/hopper.cuh"
#include "pairs.cuh"

constexpr int kPairs = sizeof(Packet) / sizeof(Pair<T>);
constexpr int kStripes = (ROW_PACKETS + 31) / 32;
constexpr int kPartPackets = PARTS == 1 ? ROW_PACKETS : (kStripes + PARTS - 1) / PARTS * 32;

// The elements that go with one packet of T.
template <typename Element>
struct alignas(sizeof(Element) < sizeof(T) ? 8 : 16) Vector {
  Pair<Element> pairs[kPairs];
};

struct NormArrays {
  const Vector<Residual>* residual;
  const Vector<Weight>* weight;
  Vector<T>* normed;
  Vector<Residual>* new_residual;
};

struct NormProblem {
  int rows;
  float inverse_width, eps;
};

struct Ignore {
  __device__ void operator()(size_t, Packet) const {}
};

__device__ __forceinline__ size_t packet_index(int row, int column) {
  return size_t(row) * ROW_PACKETS + column;
}

// All of a block's threads, in whole warps, call `begin`, `add` and `normalise` for each batch.
// Each of its kRows rows has kRowWarps warps. With PARTS above 1 there is one batch.
template <int kRows, int kRowWarps>
class RowNorm {
  static_assert(PARTS == 1 || kRows == 1);
  static constexpr int kItems = (kPartPackets + 32 * kRowWarps - 1) / (32 * kRowWarps);

 public:
  static constexpr int kBatchRows = kRows;

  struct Storage {
    float squares[2][kRows][kStripes];  // A batch writes one while the last may still be read.
    jax_ext::Mbarrier all_parts;
  };

  __device__ __forceinline__ RowNorm(Storage& storage, NormArrays arrays, NormProblem problem)
      : storage_(storage), arrays_(arrays), problem_(problem) {
    const int thread = threadIdx.y * blockDim.x + threadIdx.x;
    lane_ = thread % 32;
    slot_ = thread / 32 / kRowWarps;
    in_part_ = thread % (32 * kRowWarps);
  }

  static __device__ __forceinline__ int part_start() {
    return PARTS > 1 ? jax_ext::cluster_rank() * kPartPackets : 0;
  }

  // Starts to load the residual for the rows `row_of(first)` on, short of `row_of(end)`.
  template <typename RowOf>
  __device__ __forceinline__ void begin(int first, int end, RowOf row_of) {
    if constexpr (PARTS > 1) {
      if (slot_ == 0 && in_part_ == 0) {
        storage_.all_parts.init(1);
        storage_.all_parts.arrive_expecting(kStripes * sizeof(float));
      }
      __syncwarp();
      asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
    }
    active_ = slot_ < kRows && first + slot_ < end;
    row_ = row_of(first + slot_);
#pragma unroll
    for (int item = 0; item < kItems; ++item) {
      rows_[item] = {};
      if (has(item)) rows_[item] = arrays_.residual[index(item)];
      if (kHoldsWeights && has(item)) weights_[item] = arrays_.weight[column(item)];
    }
  }

  __device__ __forceinline__ void begin(int first, int end) {
    begin(first, end, [](int row) { return row; });
  }

  // `load(wanted, row, column)` gives a packet of what is added to the residual, or zeros, and
  // `keep(index, packet)` sees each. With PARTS of 1, this ends in a barrier for the block.
  template <typename Load, typename Keep = Ignore>
  __device__ __forceinline__ void add(Load load, Keep keep = {}) {
    Packet terms[kItems];
#pragma unroll
    for (int item = 0; item < kItems; ++item) terms[item] = load(has(item), row_, column(item));
    if constexpr (PARTS > 1) asm volatile("barrier.cluster.wait;" ::: "memory");
#pragma unroll
    for (int item = 0; item < kItems; ++item) {
      if (has(item)) keep(index(item), terms[item]);
      const float squares = warp_sum(add_term(rows_[item], terms[item]));
      if (has(item, lane_)) publish(column(item) / 32, squares);
      if (has(item)) arrays_.new_residual[index(item)] = rows_[item];
    }
    if constexpr (PARTS == 1) __syncthreads();
  }

  __device__ __forceinline__ void normalise() {
    if (active_) {
      if constexpr (PARTS > 1) storage_.all_parts.wait(0);
      scale(inverse_rms());
    }
    turn_ ^= 1;
  }

 private:
  static constexpr bool kHoldsWeights = kItems * sizeof(Vector<Weight>) <= 64;

  __device__ __forceinline__ int column(int item) const {
    return part_start() + in_part_ + item * 32 * kRowWarps;
  }

  __device__ __forceinline__ size_t index(int item) const {
    return packet_index(row_, column(item));
  }

  // Whether this thread has a packet, or the one that is `earlier` lanes before it.
  __device__ __forceinline__ bool has(int item, int earlier = 0) const {
    return active_ && column(item) - earlier < min(part_start() + kPartPackets, ROW_PACKETS);
  }

  static __device__ __forceinline__ float warp_sum(float value) {
#pragma unroll
    for (int distance = 16; distance; distance /= 2) value += __shfl_xor_sync(~0u, value, distance);
    return value;
  }

  // Returns the sum of the squares of the rounded results.
  static __device__ __forceinline__ float add_term(Vector<Residual>& row, Packet packet) {
    Vector<T> term;
    memcpy(&term, &packet, sizeof term);
    float squares = 0;
#pragma unroll
    for (int i = 0; i < kPairs; ++i) {
      row.pairs[i].add(term.pairs[i]);
      const auto [a, b] = row.pairs[i].widened();
      squares = __fmaf_rn(b, b, __fmaf_rn(a, a, squares));
    }
    return squares;
  }

  __device__ __forceinline__ void publish(int stripe, float squares) const {
    float& place = storage_.squares[turn_][slot_][stripe];
    if (lane_ >= PARTS) return;
    if constexpr (PARTS > 1) {
      asm volatile(
          "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %1, [%2];" ::"r"(
              jax_ext::cluster_address(&place, lane_)),
          "r"(__float_as_uint(squares)), "r"(jax_ext::cluster_address(&storage_.all_parts, lane_))
          : "memory");
    } else {
      place = squares;
    }
  }

  __device__ __forceinline__ float inverse_rms() const {
    float squares = 0;
#pragma unroll
    for (int first = 0; first < kStripes; first += 32) {
      if (first + lane_ < kStripes) squares += storage_.squares[turn_][slot_][first + lane_];
    }
    return rsqrtf(__fmaf_rn(warp_sum(squares), problem_.inverse_width, problem_.eps));
  }

  __device__ __forceinline__ void scale(float factor) const {
#pragma unroll
    for (int item = 0; item < kItems; ++item) {
      if (!has(item)) continue;
      const Vector<Weight> weight = kHoldsWeights ? weights_[item] : arrays_.weight[column(item)];
      Vector<T> normed;
#pragma unroll
      for (int i = 0; i < kPairs; ++i) {
        const float2 row = rows_[item].pairs[i].widened(), scales = weight.pairs[i].widened();
        normed.pairs[i] = Pair<T>::rounded({row.x * factor * scales.x, row.y * factor * scales.y});
      }
      arrays_.normed[index(item)] = normed;
    }
  }

  Storage& storage_;
  NormArrays arrays_;
  NormProblem problem_;
  int lane_, slot_, in_part_, row_, turn_ = 0;
  bool active_;
  Vector<Residual> rows_[kItems];
  Vector<Weight> weights_[kItems];
};
