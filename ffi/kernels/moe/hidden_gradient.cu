// The cotangent of the experts' hidden values, from gathered rows of the result's, and all that
// follows from it and the pre-activations. jax_ext/_ops/moe/launch.py defines
// `apply(gate, up, d_hidden, hidden&, d_gate&, d_up&)` before this.
//
// The product lacks the router's weight. Its dot product with the hidden values is then that
// weight's gradient, which so needs no result of an expert.
#include "jax_ext/gemm/epilogue/gathered.cuh"

using namespace jax_ext::gemm;
using Tiling = JAX_EXT_GATHERED_GEMM_CONFIG;
using T = Tiling::In;

struct Arrays {
  // By choice, or BY_ROW.
  const T *gate, *up;
  float* d_weights;      // In `partials` parts.
  const float* weights;  // By choice.
  // By row.
  T* weighted_hidden;
  T* d_pair;  // Of the gate and up, side by side or interleaved.
  int columns, partials;
};

struct Derivative : FunctionDefaults {
  struct Saved {
    Packed<T> gate, up;
    float weight;
  };

  static __device__ __forceinline__ int64_t place(const Piece& piece, int choice) {
    return BY_ROW ? piece.row : choice;
  }

  __device__ __forceinline__ Saved load(const Piece& piece, int choice) const {
    const int64_t at = place(piece, choice) * arrays.columns + piece.column;
    return {load_packed<true>(arrays.gate + at), load_packed<true>(arrays.up + at),
            __ldg(arrays.weights + choice)};
  }

  __device__ __forceinline__ void prefetch(const Piece& piece, int choice) const {
    const T* row =
        (threadIdx.x % 2 ? arrays.gate : arrays.up) + place(piece, choice) * arrays.columns;
    asm volatile("prefetch.global.L2 [%0];" ::"l"(row + piece.column));
  }

  __device__ __forceinline__ void operator()(const Piece* product, int choice,
                                             const Saved& saved) const {
    const Piece& piece = *product;
    const Eight<T> gate = saved.gate.unpacked(), up = saved.up.unpacked();
    Eight<float> hidden, d_gate, d_up;
    float dot = 0;
#pragma unroll
    for (int i = 0; i < kPieceColumns; ++i) {
      apply(gate[i], up[i], saved.weight * piece.values[i], hidden[i], d_gate[i], d_up[i]);
      dot += piece.values[i] * hidden[i];
      hidden[i] *= saved.weight;
    }
    const int64_t first = int64_t{piece.row} * arrays.columns;
    piece.store(arrays.weighted_hidden + first + piece.column, hidden);
    T* pair = arrays.d_pair + 2 * first + piece.column * (1 + INTERLEAVED);
    if constexpr (INTERLEAVED) interleave(d_gate, d_up);
    piece.store(pair, d_gate);
    piece.store(pair + (INTERLEAVED ? kPieceColumns : arrays.columns), d_up);

    dot = partial_sum(piece, dot);
    if (piece.stores_partial)
      arrays.d_weights[place(piece, choice) * arrays.partials + piece.partial] = dot;
  }

  const Arrays& arrays;
};

extern "C" __global__ void __launch_bounds__(Tiling::kThreads, 1)
    jax_ext_experts_hidden_gradient(const __grid_constant__ Gathered<Tiling> product,
                                    const __grid_constant__ Arrays arrays) {
  for_each_piece(product, Derivative{{}, arrays});
}
