// The cotangent of an MLP's hidden values, and all that follows from it and the pre-activations,
// quantised for the products that take it. jax_ext/_ops/fp8/kernels/gate.py defines
// `apply(gate, up, d_hidden, hidden&, d_gate&, d_up&)` before this.
//
// The product lacks any router's weight, as in moe/hidden_gradient.cu.
#include "epilogue.cuh"

using namespace jax_ext;
using namespace jax_ext::gemm;
using Tiling = JAX_EXT_GEMM_CONFIG;

struct Arrays {
  // By choice.
  ByRows kept[2];
  const int* choices;
  const float* weights;
  float* d_weights;  // In a part for each block of columns.
  // By row. The gate's cotangent is padded to whole blocks, and up's follows it.
  ByRows d_pair;
  ByTokens hidden, d_gate, d_up;
  int d_up_column;  // Where it starts in `d_up`, which may be `d_gate`.
};

struct Derivative : QuantizingEpilogue<Tiling, POWER_OF_TWO> {
  __device__ __forceinline__ explicit Derivative(const Arrays& arrays) : arrays(arrays) {}

  __device__ __forceinline__ void start(const Work& work) const {
    const int row = kept_rows(work, arrays.choices).own, across = threadIdx.x % 2 * kBlock;
    if (row < 0 || across >= work.columns) return;
    auto prefetch = [](const void* line) { asm volatile("prefetch.global.L2 [%0];" ::"l"(line)); };
#pragma unroll
    for (const ByRows& kept : arrays.kept) {
      prefetch(kept.values + int64_t{row} * kept.stride + work.column + across);
      prefetch(&kept.scale(row, work.column + across));
    }
  }

  __device__ __forceinline__ void take(const Accumulator<2 * kBlock>& sum, const Work& work) {
    if (work.rows <= 0) return;
    const PerRow<int> kept = kept_rows(work, arrays.choices);
    Sums sums;
    sums.take(sum);
    // One copy of this long code stays in the instruction cache.
#pragma unroll 1
    for (int across = 0; across < min(work.columns, 2 * kBlock); across += kBlock) {
      take_block(sums.words, work, across, kept);
#pragma unroll
      for (int i = 0; i < kBlockWords; ++i) sums.words[i] = sums.words[kBlockWords + i];
    }
  }

  __device__ __forceinline__ void take_block(const uint32_t* words, const Work& work, int across,
                                             PerRow<int> kept) const {
    const int column = work.column + across, blocks = arrays.kept[0].scales_stride;
    Packed<__nv_fp8_e4m3> saved[2][kPatch];
#pragma unroll
    for (int i = 0; i < kPatch; ++i) {
      const int row = kept[i];
      saved[0][i] = arrays.kept[0].load(row, column),
      saved[1][i] = arrays.kept[1].load(row, column);
    }
    PerRow<float> scales[2] = {}, weights{};
    if (kept.own >= 0) {
#pragma unroll
      for (int i = 0; i < 2; ++i) scales[i].own = __ldg(&arrays.kept[i].scale(kept.own, column));
      if constexpr (HAS_WEIGHTS) weights.own = __ldg(arrays.weights + kept.own);
    }

    const NarrowPatch products = patch_of(words);
    const int rows = work.rows - Patch::row(), columns = work.columns - across - Patch::column();
    NarrowPatch hidden, d_pair[2];
    Eight<float> dots{};
#pragma unroll
    for (int i = 0; i < kPatch; ++i) {
      const Eight<float> gate = dequantized(saved[0][i], scales[0][i]);
      const Eight<float> up = dequantized(saved[1][i], scales[1][i]), product = products.row(i);
      const float weight = HAS_WEIGHTS ? weights[i] : 1;
      Eight<float> values, d_gate, d_up;
#pragma unroll
      for (int j = 0; j < kPatch; ++j) {
        apply(gate[j], up[j], weight * product[j], values[j], d_gate[j], d_up[j]);
        if (j < columns) dots[i] += product[j] * values[j];
        values[j] *= weight;
      }
      hidden.set_row(i, values), d_pair[0].set_row(i, d_gate), d_pair[1].set_row(i, d_up);
    }
    if (work.rows < kBlock || work.columns - across < kBlock) {
      hidden.crop(rows, columns), d_pair[0].crop(rows, columns), d_pair[1].crop(rows, columns);
    }
    if constexpr (HAS_WEIGHTS) {
      const float dot = along_rows(dots, [](float a, float b) { return a + b; }).own;
      if (kept.own >= 0 && threadIdx.x % 2 == 0) {
        arrays.d_weights[int64_t{kept.own} * blocks + column / kBlock] = dot;
      }
    }

    const int block = token_block(work.batch, work.row);
    if constexpr (BY_TOKENS) by_tokens(hidden.widened(), arrays.hidden, block, column);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      const Patch patch = d_pair[i].widened();
      by_rows(patch, arrays.d_pair, rows_of(work), column + i * blocks * kBlock);
      if constexpr (BY_TOKENS) {
        by_tokens(patch, i ? arrays.d_up : arrays.d_gate, block, column + i * arrays.d_up_column);
      }
    }
  }

  const Arrays& arrays;
};

extern "C" __global__ void __launch_bounds__(Tiling::kThreads, 1)
    jax_ext_fp8_gate_gradient(const __grid_constant__ RowsAndWeights operands,
                              const __grid_constant__ RowStrips<Tiling> strips,
                              const __grid_constant__ Arrays arrays) {
  run<Tiling>(strips.scheduler<GROUPED, false>(), RowsTimesWeights<Tiling>{operands},
              Derivative(arrays));
}
