// LANES lanes of a warp hold a head. Each of the first PIECES has 8 features of both its halves.
#pragma once

#include "jax_ext/gemm/epilogue/piece.cuh"

using namespace jax_ext::gemm;

constexpr int kSize = 16 * PIECES, kQueries = HEADS - 2 * KV_HEADS;
enum Kind { kQuery, kKey, kValue };

template <typename Value>
struct Loaded {
  Packed<Value> halves[2];
};

struct Features {
  __device__ __forceinline__ Features() : halves{} {}
  template <typename Value>
  __device__ __forceinline__ Features(const Loaded<Value>& loaded)
      : halves{widened(loaded.halves[0].unpacked()), widened(loaded.halves[1].unpacked())} {}
  __device__ __forceinline__ float& operator[](int i) { return halves[i / 8][i % 8]; }

  Eight<float> halves[2];
};

// This lane's part of a head, which may lie past the last one.
class Head {
 public:
  __device__ __forceinline__ Head(int64_t block, int64_t rows)
      : index_(block * (THREADS / LANES) + threadIdx.x / LANES), row_(index_ / HEADS) {
    const int head = index_ % HEADS;
    kind = head < kQueries ? kQuery : head < kQueries + KV_HEADS ? kKey : kValue;
    among_kind_ =
        kind == kQuery ? row_ * kQueries + head : row_ * KV_HEADS + (head - kQueries) % KV_HEADS;
    exists = row_ < rows && has_piece();
  }

  __device__ __forceinline__ static bool has_piece() { return threadIdx.x % LANES < PIECES; }
  __device__ __forceinline__ static int column() { return threadIdx.x % LANES * 8; }

  // Where the head starts, in the fused array and in one of the three.
  template <typename Value>
  __device__ __forceinline__ Value* fused(Value* qkv) const {
    return qkv + index_ * kSize;
  }
  template <typename Value>
  __device__ __forceinline__ Value* apart(Value* queries, Value* keys, Value* values) const {
    return (kind == kQuery ? queries : kind == kKey ? keys : values) + among_kind_ * kSize;
  }

  // Zeros, for a part that does not exist.
  template <bool kOnce = true, typename Value>
  __device__ __forceinline__ Loaded<Value> load(const Value* head) const {
    if (!exists) return {};
    return {{load_packed<kOnce>(head + column()), load_packed<kOnce>(head + kSize / 2 + column())}};
  }

  __device__ __forceinline__ Features weights(const float* both) const {
    return load<false>(both + (kind == kKey) * kSize);
  }

  __device__ __forceinline__ int position(const int* positions) const {
    return exists ? __ldg(positions + row_) : 0;
  }

  // By `sign` times its angles. A value stays as it is, even an infinite one.
  __device__ __forceinline__ void turn(Features& x, int position, const float* frequencies,
                                       float sign) const {
    if (!exists || kind == kValue) return;
    const Eight<float> steps = load_eight(frequencies + column());
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      // The fast sine is exact only within a turn. Two floats hold enough of 2 pi to take off more.
      const float whole = __fmul_rn(position, steps[i]), turns = rintf(whole * 0.159154943f);
      const float angle = sign * fmaf(turns, 1.74845553e-7f, fmaf(turns, -6.28318548f, whole));
      const float cos = __cosf(angle), sin = __sinf(angle), a = x[i], b = x[8 + i];
      x[i] = a * cos - b * sin, x[8 + i] = b * cos + a * sin;
    }
  }

  Kind kind;
  bool exists;

 private:
  int64_t index_, row_, among_kind_;
};

template <typename Value>
__device__ __forceinline__ void store(bool exists, Value* head, const Features& x) {
  const Piece piece{.is_inside = exists};
  piece.store(head + Head::column(), x.halves[0]);
  piece.store(head + kSize / 2 + Head::column(), x.halves[1]);
}

// Over the lanes whose numbers differ by `first`, twice that, and so on below `end`.
__device__ __forceinline__ float over_lanes(float sum, int first, int end) {
#pragma unroll
  for (int lanes = first; lanes < end; lanes *= 2) sum += __shfl_xor_sync(~0u, sum, lanes);
  return sum;
}

// All of a warp's lanes call it.
__device__ __forceinline__ float mean_product(Features& a, Features& b) {
  float sum = 0;
#pragma unroll
  for (int i = 0; i < 16; ++i) sum += a[i] * b[i];
  return over_lanes(sum, 1, LANES) * (1.f / kSize);
}
