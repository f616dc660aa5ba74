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

// One matrix for each rank, stacked so that they take turns by row of tiles. A wave of a
// BandedSchedule then has tiles for many ranks, and each rank's tiles come at an even pace.
struct InterleavedSchedule {
  BandedSchedule stacked;  // One batch, with the rows of all ranks.
  int ranks;

  // Its batch is the rank.
  constexpr Tile operator[](unsigned index) const {
    const Tile tile = stacked[index];
    return {tile.row % ranks, tile.row / ranks, tile.column};
  }

  // The index of a rank's `nth` tile.
  constexpr int index_of(int rank, unsigned nth) const {
    const unsigned columns = stacked.columns, band = stacked.band;
    // A band has whole rows of the rank's tiles, so row `nth / columns` lies in the right one.
    const unsigned top = (nth / columns * ranks + rank) / band * band;
    const unsigned height = stacked.rows - top < band ? stacked.rows - top : band;
    const unsigned above = (top + ranks - 1 - rank) / ranks;
    const unsigned within = (top + height + ranks - 1 - rank) / ranks - above;
    const unsigned in_band = nth - above * columns;
    const unsigned row = (above + in_band % within) * ranks + rank;
    return top * columns + in_band / within * height + row - top;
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
