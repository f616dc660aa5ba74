// Gathered rows times their group's weights. jax_ext/_ops/moe/parts.py launches it.
#include "jax_ext/gemm/epilogue/gathered.cuh"

using namespace jax_ext::gemm;
using Tiling = JAX_EXT_GATHERED_GEMM_CONFIG;

struct Store : FunctionDefaults {
  __device__ __forceinline__ void operator()(const Piece* piece, int, int) const {
    piece->store(out.at(piece->row, piece->column), piece->values);
  }
  __device__ __forceinline__ void clear(const Piece& piece) const {
    piece.store(out.at(piece.row, piece.column), Eight<float>{});
  }

  const Matrix<Tiling::In>& out;
};

extern "C" __global__ void __launch_bounds__(Tiling::kThreads, 1)
    jax_ext_gathered_dot(const __grid_constant__ Gathered<Tiling> product,
                         const __grid_constant__ Matrix<Tiling::In> out) {
  for_each_piece(product, Store{{}, out});
}
