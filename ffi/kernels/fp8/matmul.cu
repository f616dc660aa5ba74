// Block-scaled rows times weights, dense or grouped. jax_ext/_ops/fp8/kernels/matmul.py launches
// it.
#include "jax_ext/gemm/dense.cuh"
#include "jax_ext/gemm/epilogue/store.cuh"
#include "rows.cuh"

using namespace jax_ext;
using namespace jax_ext::gemm;
using Tiling = JAX_EXT_GEMM_CONFIG;

struct Tiles {
#if GROUPED
  __device__ __forceinline__ auto scheduler() const { return strips.scheduler<true, true>(); }

  RowStrips<Tiling> strips;
#else
  __device__ __forceinline__ auto scheduler() const { return dense_scheduler<Tiling>(all, shared); }

  DenseTiles all;
  SharedTiles shared;
#endif
};

extern "C" __global__ void __launch_bounds__(Tiling::kThreads, 1)
    jax_ext_fp8_matmul(const __grid_constant__ RowsAndWeights operands,
                       const __grid_constant__ Tiles tiles,
                       const __grid_constant__ TensorMap out_map, const Matrix<OUT> out) {
  run<Tiling>(tiles.scheduler(), RowsTimesWeights<Tiling>{operands},
              StripStore<Tiling, OUT>(out_map, out));
}
