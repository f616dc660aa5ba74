// An MLP's hidden values and pre-activations, quantised by rows. jax_ext/_ops/fp8/kernels/gate.py
// defines `apply(gate, up, hidden&)` before this.
#include "epilogue.cuh"

using namespace jax_ext;
using namespace jax_ext::gemm;
using Tiling = JAX_EXT_GEMM_CONFIG;

struct Arrays {
  ByRows hidden, kept[2];
  const int* choices;
  const float* biases[2];  // Their rows are padded with zeros to whole blocks.
};

struct Gate : QuantizingEpilogue<Tiling, POWER_OF_TWO> {
  __device__ __forceinline__ explicit Gate(const Arrays& arrays) : arrays(arrays) {}

  __device__ __forceinline__ void take(const Accumulator<2 * kBlock>& sum, const Work& work) {
    if (warp() * kWarpRows >= work.rows || work.columns <= 0) return;
    const PerRow<int> kept = KEEPS ? kept_rows(work, arrays.choices) : PerRow<int>{};
    Sums sums;
    sums.take(sum);
    NarrowPatch pair[] = {patch_of(sums.words), patch_of(sums.words + kBlockWords)};
    if constexpr (HAS_BIASES) add_biases(pair[0], 0, work), add_biases(pair[1], 1, work);

    Patch hidden;
#pragma unroll
    for (int i = 0; i < kPatch; ++i) {
      const Eight<float> gate = pair[0].row(i), up = pair[1].row(i);
#pragma unroll
      for (int j = 0; j < kPatch; ++j) apply(gate[j], up[j], hidden.rows[i][j]);
    }
    if (work.columns < kBlock) {
#pragma unroll
      for (int i = 0; i < kPatch * kPatch; ++i) {
        if (Patch::column() + i % kPatch >= work.columns) hidden.rows[i / kPatch][i % kPatch] = 0;
      }
    }
    by_rows(hidden, arrays.hidden, rows_of(work), work.column);
    if constexpr (KEEPS) {
#pragma unroll
      for (int i = 0; i < 2; ++i) by_rows(pair[i].widened(), arrays.kept[i], kept, work.column);
    }
  }

  __device__ __forceinline__ void add_biases(NarrowPatch& patch, int which,
                                             const Work& work) const {
    const int64_t first = int64_t{work.batch} * arrays.hidden.scales_stride * kBlock + work.column;
    const Eight<float> biases = load_eight(arrays.biases[which] + first + Patch::column());
#pragma unroll
    for (int i = 0; i < kPatch; ++i) {
      Eight<float> row = patch.row(i);
#pragma unroll
      for (int j = 0; j < kPatch; ++j) row[j] += biases[j];
      patch.set_row(i, row);
    }
  }

  const Arrays& arrays;
};

extern "C" __global__ void __launch_bounds__(Tiling::kThreads, 1)
    jax_ext_fp8_gate(const __grid_constant__ RowsAndWeights operands,
                     const __grid_constant__ RowStrips<Tiling, kBlock> strips,
                     const __grid_constant__ Arrays arrays) {
  run<Tiling>(strips.scheduler<GROUPED, false>(), RowsTimesWeights<Tiling, true>{operands},
              Gate(arrays));
}
