// The order in which clusters take output tiles. Plain C++, so that it is tested on the host.
#pragma once

namespace jax_ext::gemm {

struct Tile {
  int batch, row, column;
};

// Tiles that run at the same time should form a square, so that they share operands in L2. The
// order goes down a raster group of rows, then across it, and back across the next group.
struct RasterSchedule {
  int batches, rows, columns, raster_rows;

  constexpr int count() const { return batches * rows * columns; }

  constexpr Tile operator[](unsigned index) const {
    const unsigned batch = index / (rows * columns), in_batch = index % (rows * columns);
    const unsigned which = in_batch / (raster_rows * columns),
                   in_group = in_batch % (raster_rows * columns);
    const int top = which * raster_rows;
    const unsigned height = rows - top < raster_rows ? rows - top : raster_rows;
    const int across = in_group / height;
    return {int(batch), top + int(in_group % height), which % 2 ? columns - 1 - across : across};
  }
};

// One matrix for each rank, stacked so that they take turns by row of tiles. A wave of a
// RasterSchedule then has tiles for many ranks, and each rank's tiles come at an even pace.
struct InterleavedSchedule {
  RasterSchedule stacked;  // One batch, with the rows of all ranks.
  int ranks;

  // Its batch is the rank.
  constexpr Tile operator[](unsigned index) const {
    const Tile tile = stacked[index];
    return {tile.row % ranks, tile.row / ranks, tile.column};
  }

  // The index of a rank's `nth` tile.
  constexpr int index_of(int rank, unsigned nth) const {
    const unsigned columns = stacked.columns, raster_rows = stacked.raster_rows;
    // A raster group has whole rows of the rank's tiles, so row `nth / columns` lies in the right
    // one.
    const unsigned top = (nth / columns * ranks + rank) / raster_rows * raster_rows;
    const unsigned height = stacked.rows - top < raster_rows ? stacked.rows - top : raster_rows;
    const unsigned above = (top + ranks - 1 - rank) / ranks;
    const unsigned within = (top + height + ranks - 1 - rank) / ranks - above;
    const unsigned in_group = nth - above * columns;
    const unsigned row = (above + in_group % within) * ranks + rank;
    return top * columns + in_group / within * height + row - top;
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
