// The experts' hidden values, from gathered tokens. jax_ext/_ops/moe/launch.py defines
// `apply(gate, up, hidden&)` before this.
#include "jax_ext/gemm/epilogue/gathered.cuh"

using namespace jax_ext::gemm;
using Tiling = JAX_EXT_GATHERED_GEMM_CONFIG;
using T = Tiling::In;

struct Arrays {
  T* hidden;                     // By row.
  T *kept_gate, *kept_up;        // By choice, or BY_ROW.
  const T *gate_bias, *up_bias;  // If they are interleaved, the second is 8 past the first.
  int columns, bias_stride;
};

struct Activation : FunctionDefaults {
  struct Biases {
    Packed<T> first, second;
  };

  __device__ __forceinline__ Biases load(const Piece& piece, int) const {
    if constexpr (!HAS_BIASES) return {};
    const int at = piece.batch * arrays.bias_stride + piece.column * (1 + Tiling::kInterleaves);
    return {load_packed<false>(arrays.gate_bias + at), load_packed<false>(arrays.up_bias + at)};
  }

  __device__ __forceinline__ void operator()(const Piece* pair, int choice,
                                             const Biases& biases) const {
    const Piece& piece = pair[0];
    Eight<float> gate = pair[0].values, up = pair[1].values, hidden;
    if constexpr (HAS_BIASES) {
      Eight<T> first = biases.first.unpacked(), second = biases.second.unpacked();
      if constexpr (Tiling::kInterleaves) deinterleave(first, second);
#pragma unroll
      for (int i = 0; i < kPieceColumns; ++i) {
        // Rounded, so that the backward pass sees the same values.
        gate[i] = T(gate[i] + float(first[i])), up[i] = T(up[i] + float(second[i]));
      }
    }
    if constexpr (KEEPS) {
      const int64_t at = int64_t{BY_ROW ? piece.row : choice} * arrays.columns + piece.column;
      piece.store(arrays.kept_gate + at, gate), piece.store(arrays.kept_up + at, up);
    }
#pragma unroll
    for (int i = 0; i < kPieceColumns; ++i) apply(gate[i], up[i], hidden[i]);
    piece.store(arrays.hidden + int64_t{piece.row} * arrays.columns + piece.column, hidden);
  }

  const Arrays& arrays;
};

extern "C" __global__ void __launch_bounds__(Tiling::kThreads, 1)
    jax_ext_experts_up(const __grid_constant__ Gathered<Tiling> product,
                       const __grid_constant__ Arrays arrays) {
  for_each_piece(product, Activation{{}, arrays});
}
