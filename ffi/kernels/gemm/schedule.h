// The order in which clusters take output tiles. Plain C++, so that it is tested on the host.
#pragma once

namespace jax_ext::gemm {

struct Tile {
  int batch, row, column;
};

// Tiles that run at the same time should form a square, so that they share operands in L2. The
// order goes down a band of rows, then across it, and back across the next band.
struct BandedSchedule {
  int batches, rows, columns, band;

  constexpr int count() const { return batches * rows * columns; }

  constexpr Tile operator[](unsigned index) const {
    const unsigned batch = index / (rows * columns), in_batch = index % (rows * columns);
    const unsigned which = in_batch / (band * columns), in_band = in_batch % (band * columns);
    const int top = which * band;
    const unsigned height = rows - top < band ? rows - top : band;
    const int across = in_band / height;
    return {int(batch), top + int(in_band % height), which % 2 ? columns - 1 - across : across};
  }
};

struct StepRange {
  int first, count;
};

// One of `parts` nearly equal parts of the contraction.
constexpr StepRange SplitSteps(int steps, int parts, int part) {
  const int least = steps / parts, longer = steps % parts;
  return {part * least + (part < longer ? part : longer), least + (part < longer)};
}

}  // namespace jax_ext::gemm
