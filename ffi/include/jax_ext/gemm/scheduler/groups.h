// How groups of rows are cut into tiles. Plain C++, so that it is tested on the host.
#pragma once

#include "../work.h"
#include "raster.h"

namespace jax_ext::gemm {

constexpr int kNoGroup = -1;   // The group of rows that belong to none, whose results are zero.
constexpr int kFinished = -1;  // The `rows` that follow the last tile.

// Consecutive rows of one group. In a table, `tile` counts the tiles of the spans before it,
// and spans of kFinished rows come last. As a cluster's work, `tile` says which columns.
struct alignas(16) RowSpan {
  int group, first_row, rows, tile;
};

// One of `parts` parts of nearly equal height, each of which starts on a granule.
constexpr RowSpan PartOf(RowSpan whole, int granule, int parts, int part) {
  const auto [first, count] = SplitSteps(CeilDiv(whole.rows, granule), parts, part);
  const int left = whole.rows - first * granule;
  return {whole.group, whole.first_row + first * granule,
          left < count * granule ? left : count * granule, whole.tile};
}

// Cuts a span into the fewest strips of at most `tile_rows`, each of `tiles_across` tiles.
// Strips of nearly equal height load fewer bytes for their work than whole ones and a remainder.
struct StripSchedule {
  int tile_rows, granule, tiles_across, raster_rows;

  constexpr int count(int rows) const { return CeilDiv(rows, tile_rows) * tiles_across; }

  constexpr RowSpan work(RowSpan span, int index) const {
    const int strips = CeilDiv(span.rows, tile_rows);
    // Raster groups of about `raster_rows` strips. A thin last one would read all the weights for a
    // few rows.
    const int raster_groups = strips < raster_rows ? 1 : (strips + raster_rows / 2) / raster_rows;
    const Tile tile = RasterOf(1, strips, tiles_across, CeilDiv(strips, raster_groups))[index];
    span.tile = tile.column;
    return PartOf(span, granule, strips, tile.row);
  }
};

// A dense product's tiles. Those of a last wave that would leave clusters idle are cut into
// `last_parts`, which must be at most a strip's granules.
struct DenseSchedule {
  StripSchedule strips;
  int rows, whole_tiles, last_parts;

  constexpr RowSpan operator[](int index) const {
    if (index < whole_tiles) return strips.work({0, 0, rows, 0}, index);
    const int tile = whole_tiles + (index - whole_tiles) / last_parts;
    if (tile >= strips.count(rows)) return {kNoGroup, 0, kFinished, 0};
    return PartOf(strips.work({0, 0, rows, 0}, tile), strips.granule, last_parts,
                  (index - whole_tiles) % last_parts);
  }
};

// Gives each of a group's tiles all its rows, to contract them.
struct WholeGroups {
  constexpr RowSpan work(RowSpan span, int index) const {
    return {span.group, span.first_row, span.rows, index};
  }
};

// What table.cuh writes: this, and then the spans.
struct alignas(RowSpan) GroupTable {
  RowSpan* spans() { return reinterpret_cast<RowSpan*>(this + 1); }

  int claimed_tiles;
};

}  // namespace jax_ext::gemm
