// The arrays that a generated epilogue reads and writes. All their rows have `columns` elements,
// a multiple of 8.
#pragma once

#include "jax_ext/gemm/epilogue/piece.cuh"
#include "jax_ext/gemm/epilogue/scalars.h"

namespace jax_ext::gemm {

// Which of an operand's rows belongs to a row of the result.
enum class Rows { kFirst, kSame, kDigit, kGroup };

// One value for all of a piece.
template <typename T>
struct Repeated {
  __device__ __forceinline__ Eight<T> unpacked() const {
    return {value, value, value, value, value, value, value, value};
  }

  T value;
};

template <typename T, Rows kRows, bool kHasColumns>
struct Input {
  __device__ __forceinline__ auto load(const Piece& piece, int columns) const {
    const int64_t row = kRows == Rows::kSame    ? piece.row
                        : kRows == Rows::kDigit ? digit.of(piece.row)
                        : kRows == Rows::kGroup ? piece.batch
                                                : 0;
    if constexpr (kHasColumns) {
      // A result may replace this array. A piece that counts is read only before its own store.
      return load_packed<kRows == Rows::kSame>(data + row * columns + piece.column);
    } else {
      return Repeated<T>{data[row]};
    }
  }

  // Brings a tile to L2. A load from memory would outlast a step of the main loop.
  __device__ __forceinline__ void prefetch(const Work& work, int down, int across,
                                           int columns) const {
    if constexpr (kRows == Rows::kSame && kHasColumns) {
      if (sizeof(T) == 1 && (columns | work.column | across) % 16) return;  // It takes 16 bytes.
      const T* row = data + int64_t{work.row} * columns + work.column;
      const int bytes = CeilDiv(across, kPieceColumns) * sizeof(Eight<T>);
#pragma unroll 1
      for (int i = 0; i < down; ++i, row += columns) {
        asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(row), "r"(bytes));
      }
    }
  }

  const T* data;
  Digit digit;
};

// The rows of `kPacked` results take turns in one array.
template <typename T, int kPacked>
struct Output {
  // Floats are rounded here.
  template <typename Value>
  __device__ __forceinline__ void store(const Piece& piece, int columns,
                                        const Eight<Value>& values) const {
    T* to = data + int64_t{piece.row} * kPacked * columns + piece.column;
    if constexpr (sizeof(T) == 1 && sizeof(Value) == 4) {
      Eight<T> narrow;
#pragma unroll
      for (int i = 0; i < kPieceColumns; ++i) narrow[i] = scalars::rounded<T>(values[i]);
      piece.store(to, narrow);
    } else {
      piece.store(to, values);
    }
  }

  T* data;
};

}  // namespace jax_ext::gemm
