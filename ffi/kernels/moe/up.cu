// The experts' hidden values, from gathered tokens. jax_ext/_ops/moe/launch.py defines
// `apply(gate, up, hidden&)` before this.
#include "jax_ext/gemm/epilogue/transposed.cuh"
#include "jax_ext/gemm/transposed.cuh"

using namespace jax_ext::gemm;
using Tiling = JAX_EXT_TRANSPOSED_GEMM_CONFIG;
using T = Tiling::In;

struct Activation {
  __device__ __forceinline__ int load(const Piece& piece) const {
    return KEEPS ? __ldg(slot_of_row + piece.row) : 0;
  }

  __device__ __forceinline__ void operator()(Piece gate, Piece up, int slot) const {
    if constexpr (HAS_BIASES) add_biases(gate, up);
    if constexpr (KEEPS) {
      gate.store(kept_gate + int64_t{slot} * columns + gate.column, gate.values);
      gate.store(kept_up + int64_t{slot} * columns + gate.column, up.values);
    }
    Eight<float> values;
#pragma unroll
    for (int i = 0; i < kPieceColumns; ++i) apply(gate.values[i], up.values[i], values[i]);
    gate.store(hidden + int64_t{gate.row} * columns + gate.column, values);
  }

  // The table has no rows without a group.
  __device__ __forceinline__ void clear(const Piece&) const {}

  // The sums are rounded, so that the backward pass sees the same values.
  __device__ __forceinline__ void add_biases(Piece& gate, Piece& up) const {
    const int at = gate.batch * bias_stride + gate.column * (1 + Tiling::kInterleaves);
    Eight<T> first = load_eight(gate_bias + at), second = load_eight(up_bias + at);
    if constexpr (Tiling::kInterleaves) deinterleave(first, second);
#pragma unroll
    for (int i = 0; i < kPieceColumns; ++i) {
      gate.values[i] = T(gate.values[i] + float(first[i]));
      up.values[i] = T(up.values[i] + float(second[i]));
    }
  }

  T* hidden;  // By row.
  T *kept_gate, *kept_up;  // By slot.
  const T *gate_bias, *up_bias;  // If they are interleaved, the second is 8 past the first.
  const int* slot_of_row;
  int columns, bias_stride;
};

extern "C" __global__ void __launch_bounds__(Tiling::kThreads, 1)
    jax_ext_experts_up(const __grid_constant__ Transposed<Tiling> product,
                       const __grid_constant__ Activation activation) {
  run(product, PairedPieces<Tiling, Activation>(activation));
}
