// Eight neighbours in a row of a result: what one thread of a fused epilogue sees at a time.
#pragma once

#include "jax_ext/gemm/epilogue/staging.cuh"
#include "jax_ext/gemm/work.h"

namespace jax_ext::gemm {

constexpr int kPieceColumns = 8;

template <typename T>
struct alignas(sizeof(T) == 1 ? 8 : 16) Eight {
  __device__ __forceinline__ T& operator[](int i) { return at[i]; }
  __device__ __forceinline__ const T& operator[](int i) const { return at[i]; }

  T at[kPieceColumns];
};

template <typename T>
__device__ __forceinline__ Eight<float> widened(const Eight<T>& narrow) {
  Eight<float> wide;
#pragma unroll
  for (int i = 0; i < kPieceColumns; ++i) wide[i] = float(narrow[i]);
  return wide;
}

// Makes 16 values that take turns of two sets of 8.
template <typename T>
__device__ __forceinline__ void interleave(Eight<T>& first, Eight<T>& second) {
  const Eight<T> sets[] = {first, second};
#pragma unroll
  for (int i = 0; i < kPieceColumns; ++i)
    first[i] = sets[i % 2][i / 2], second[i] = sets[i % 2][4 + i / 2];
}

template <typename T>
__device__ __forceinline__ void deinterleave(Eight<T>& first, Eight<T>& second) {
  const Eight<T> halves[] = {first, second};
#pragma unroll
  for (int i = 0; i < kPieceColumns; ++i) {
    first[i] = halves[i / 4][i % 4 * 2], second[i] = halves[i / 4][i % 4 * 2 + 1];
  }
}

// Eight values as they were loaded. Taking the words apart would wait for the load.
template <typename T>
struct alignas(Eight<T>) Packed {
  __device__ __forceinline__ Eight<T> unpacked() const {
    Eight<T> eight;
#pragma unroll
    for (int i = 0; i < 2 * sizeof(T); ++i) {
      uint32_t word = words[i];
      asm volatile("" : "+r"(word));  // Or the compiler would take it apart early.
      reinterpret_cast<uint32_t*>(&eight)[i] = word;
    }
    return eight;
  }

  uint32_t words[2 * sizeof(T)];
};

// Reads from a multiple of 8 elements, which the kernel has not written. What is read `kOnce`
// should not take room in the caches.
template <bool kOnce, typename T>
__device__ __forceinline__ Packed<T> load_packed(const T* from) {
  Packed<T> to;
  if constexpr (sizeof(T) == 1) {
    reinterpret_cast<uint2&>(to) = __ldg(reinterpret_cast<const uint2*>(from));
  } else if constexpr (kOnce && sizeof(T) == 2) {  // A wider type's two loads share their sectors.
    asm("ld.global.nc.L1::no_allocate.L2::cache_hint.v4.b32 {%0, %1, %2, %3}, [%4], %5;"
        : "=r"(to.words[0]), "=r"(to.words[1]), "=r"(to.words[2]), "=r"(to.words[3])
        : "l"(from), "l"(detail::cache_policy<Evict::kFirst>()));
  } else {
#pragma unroll
    for (int i = 0; i < sizeof(T) / 2; ++i) {
      reinterpret_cast<uint4*>(&to)[i] = __ldg(reinterpret_cast<const uint4*>(from) + i);
    }
  }
  return to;
}

template <typename T>
__device__ __forceinline__ Eight<T> load_eight(const T* from) {
  return load_packed<false>(from).unpacked();
}

// Stores a uint2 or a uint4. With a branch, the loads that follow could not start early.
template <typename Words>
__device__ __forceinline__ void store_if(bool is_inside, void* to, Words words) {
  if constexpr (sizeof(Words) == 8) {
    asm volatile(
        "{ .reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.v2.b32 [%1], {%2, %3}; }" ::"r"(
            int(is_inside)),
        "l"(to), "r"(words.x), "r"(words.y));
  } else {
    asm volatile(
        "{ .reg .pred p; setp.ne.b32 p, %0, 0; @p st.global.v4.b32 [%1], {%2, %3, %4, %5}; }" ::"r"(
            int(is_inside)),
        "l"(to), "r"(words.x), "r"(words.y), "r"(words.z), "r"(words.w));
  }
}

struct Piece {
  // Stores at a multiple of 8 elements, if the piece `is_inside`.
  template <typename T>
  __device__ __forceinline__ void store(T* to, const Eight<T>& eight) const {
    const uint32_t* words = reinterpret_cast<const uint32_t*>(&eight);
    if constexpr (sizeof(T) == 1) {
      store_if(is_inside, to, uint2{words[0], words[1]});
    } else {
#pragma unroll
      for (int i = 0; i < sizeof(T) / 2; ++i, words += 4) {
        store_if(is_inside, reinterpret_cast<uint4*>(to) + i,
                 uint4{words[0], words[1], words[2], words[3]});
      }
    }
  }

  // Rounds floats to a 16-bit type on their way.
  template <typename T>
    requires(sizeof(T) == 2)
  __device__ __forceinline__ void store(T* to, const Eight<float>& eight) const {
    Eight<T> rounded;
#pragma unroll
    for (int i = 0; i < kPieceColumns / 2; ++i) {
      reinterpret_cast<uint32_t*>(&rounded)[i] = round_pair<T>(eight[2 * i], eight[2 * i + 1]);
    }
    store(to, rounded);
  }

  // Always within the result, so that loads need no check.
  int batch, row, column;
  // In a dense product, each of the result's elements is in exactly one piece that is inside.
  bool is_inside;
  // In a dense product, 8 lanes have 64 neighbours in a row, of which they can make a partial
  // result. This counts those from the row's start. For each, exactly one piece `stores_partial`.
  int partial;
  bool stores_partial;
  Eight<float> values;
};

// The sum over those 8 lanes whose pieces are inside. All of a warp's lanes call it.
__device__ __forceinline__ float partial_sum(const Piece& piece, float value) {
  float sum = piece.is_inside ? value : 0;
#pragma unroll
  for (int distance = 1; distance < 8; distance *= 2) sum += __shfl_xor_sync(~0u, sum, distance);
  return sum;
}

// `down` and `across` count from the tile's corner.
__device__ __forceinline__ Piece piece_at(const Work& work, int down, int across) {
  const bool exists = down < work.rows && across < work.columns;
  const bool is_own = down >= work.repeated_rows && across >= work.repeated_columns;
  return {work.batch, work.row + min(down, work.rows - 1),
          work.column + (across < work.columns ? across : 0), exists && is_own};
}

// `kThreads` threads, counted from the block's first, call `function.clear` on a tile's pieces.
template <int kThreads, int kColumns, typename Function>
__device__ __forceinline__ void clear_pieces(const Work& work, const Function& function) {
  constexpr int kAcross = kColumns / kPieceColumns;
#pragma unroll 1
  for (int first = 0; first < work.rows; first += kThreads / kAcross) {
    function.clear(
        piece_at(work, first + threadIdx.x / kAcross, threadIdx.x % kAcross * kPieceColumns));
  }
  __syncwarp();
}

}  // namespace jax_ext::gemm
