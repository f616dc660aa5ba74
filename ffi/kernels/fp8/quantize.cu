// Reads an array once, and writes it quantised in either orientation or both.
// jax_ext/_ops/fp8/kernels/quantize.py launches these.
#include "jax_ext/gemm/scheduler/groups.h"
#include "patch.cuh"

using namespace jax_ext;
using namespace jax_ext::gemm;
using Tiles = Quantizer<POWER_OF_TWO>;

// Its rows are padded with zeros to whole pieces.
struct Source {
  // `rows` are negative for zeros. `column` is the tile's.
  __device__ __forceinline__ Patch load(PerRow<int> rows, int column) const {
    PerRow<float> of_rows{};
    if (sizeof(T) == 1 && rows.own >= 0) {
      of_rows.own = __ldg(scales + int64_t{rows.own} * CeilDiv(columns, kBlock) + column / kBlock);
    }
    column += Patch::column();
    Packed<T> packed[kPatch] = {};
#pragma unroll
    for (int i = 0; i < kPatch; ++i) {
      const int row = rows[i];
      if (row >= 0 && column < columns) {
        packed[i] = load_packed<false>(values + int64_t{row} * columns + column);
      }
    }
    Patch patch;
#pragma unroll
    for (int i = 0; i < kPatch; ++i) patch.rows[i] = wide(packed[i], of_rows, i);
    return patch;
  }

  template <typename U>
  static __device__ __forceinline__ Eight<float> wide(Packed<U> x, PerRow<float> scales, int i) {
    if constexpr (sizeof(U) == 1) {
      return dequantized(x, scales[i]);
    } else {
      return widened(x.unpacked());
    }
  }

  const T* values;
  const float* scales;  // If it is quantised itself, by rows.
  int columns;
};

struct Rows {
  // The rows of a group from those of the `index`th block of tokens on, or kFinished.
  __device__ __forceinline__ RowSpan block(int index) const {
    if constexpr (!GROUPED) return {0, index * kBlock, count - index * kBlock};
    // Each round leaves a 32nd of the table.
    int first = 0;
    for (int stride = 1 << (31 - __clz(spans - 1)) / 5 * 5; stride > 0; stride /= 32) {
      const int mine = first + threadIdx.x % 32 * stride;
      const bool is_before = mine < spans && table->spans()[mine].tile <= index;
      first += stride * (__popc(__ballot_sync(~0u, is_before)) - 1);
    }
    const RowSpan span = table->spans()[first];
    if (span.rows == kFinished) return span;
    const int skipped = (index - span.tile) * kBlock;
    return {span.group, span.first_row + skipped, span.rows - skipped};
  }

  GroupTable* table;
  const int* choices;  // For each row, its token times `per_token`, or a little more.
  int spans, count, per_token, blocks;
};

// A block takes BAND tiles in a row. Gathered tokens come several times, so all blocks of a band
// run together and find them in L2.
extern "C" __global__ void __launch_bounds__(kPatchThreads, 2)
    jax_ext_fp8_quantize(const Source source, const ByRows by_rows, const ByTokens by_tokens,
                         const Rows rows) {
  __shared__ Tiles::Staging staging;
  Tiles tiles;
  tiles.attach(staging);
  const int bands = CeilDiv(source.columns, BAND * kBlock);
  const int band = GATHERS ? blockIdx.x / rows.blocks : blockIdx.x % bands;
  const RowSpan span = rows.block(GATHERS ? blockIdx.x % rows.blocks : blockIdx.x / bands);
  if (span.rows == kFinished) return;
  const int down = PerRow<int>::row();
  const PerRow<int> to{down < span.rows ? span.first_row + down : -1};
  const PerRow<int> from{GATHERS && to.own >= 0 ? rows.choices[to.own] / rows.per_token : to.own};
#pragma unroll 1
  for (int i = 0; i < BAND; ++i) {
    const int column = (band * BAND + i) * kBlock;
    if (column >= source.columns) break;
    const Patch patch = source.load(from, column);
    if constexpr (STRAIGHT) tiles.by_rows(patch, by_rows, to, column);
    if constexpr (TRANSPOSED) {
      tiles.by_tokens(patch, by_tokens, token_block(span.group, span.first_row), column);
    }
  }
}

// A block takes one tile of a stack of matrices.
extern "C" __global__ void __launch_bounds__(kPatchThreads, 2)
    jax_ext_fp8_quantize_weights(const Source source, const ByRows straight,
                                 const ByRows transposed, int rows, int columns) {
  __shared__ Tiles::Staging staging;
  Tiles tiles;
  tiles.attach(staging);
  const int tiles_down = CeilDiv(rows, kBlock), tiles_across = CeilDiv(columns, kBlock);
  const int strip = blockIdx.x / tiles_across, column = blockIdx.x % tiles_across * kBlock;
  const int matrix = strip / tiles_down, row = strip % tiles_down * kBlock;
  const int down = row + PerRow<int>::row();
  const PerRow<int> own{down < rows ? matrix * rows + down : -1};
  const Patch patch = source.load(own, column);
  const float scale = tiles.scale_of_tile(patch), inverse = scalars::quick_inverse(scale);
  if constexpr (STRAIGHT) {
    if (threadIdx.x == 0) straight.scale(strip, column) = scale;
#pragma unroll
    for (int i = 0; i < kPatch; ++i)
      straight.store(own[i], column, to_e4m3(patch.rows[i], inverse));
  }
  if constexpr (TRANSPOSED) {
    if (threadIdx.x == 0) transposed.scale(matrix * tiles_across + column / kBlock, row) = scale;
    Eight<float> inverses;
#pragma unroll
    for (float& x : inverses.at) x = inverse;
    const int64_t first = (int64_t{matrix} * columns + column) * transposed.stride + row;
    tiles.store_transposed(patch, inverses, transposed.values + first, transposed.stride,
                           columns - column, rows - row);
  }
}
