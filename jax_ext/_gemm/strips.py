"""The tiles of a product that keeps its rows, grouped or dense."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax

from jax_ext._base.numerics import ceil_div
from jax_ext._gemm.group_table import TableRequest, make_table, span_count
from jax_ext._gemm.groups import RowGroups
from jax_ext._kernel.buffer import Buffer

# Strips that run together, so that they share weights in L2. Dense tiles come in square waves.
# Grouped ones differ in length and drift apart, so those that share rows must start closer in time.
_DENSE_RASTER_ROWS, _GROUPED_RASTER_ROWS = 8, 5
_MOST_PARTS = 4  # Narrower pieces of a tile only wait for its weights.


def likely_strips(rows: int, groups: int, tile_rows: int) -> tuple[int, int]:
    """Their number and mean height, if the groups' sizes are distributed exponentially."""
    count, mean = ceil_div(rows, tile_rows), rows / groups
    if groups > 1:
        count = math.ceil(groups * math.expm1(-mean) / math.expm1(-tile_rows / mean))
    return count, ceil_div(rows, count)


class Strips(NamedTuple):
    """Each group is cut into strips of up to `tile_rows`, and each strip into a cluster's tiles.

    <jax_ext/gemm/scheduler/groups.h> does the cutting.
    """

    rows: int
    listed: int  # The groups that share the rows.
    held: int | None  # The groups of the weights, or None if the product is dense.
    tile_rows: int
    granule: int  # Strips start at multiples of it within their group.
    tiles_across: int
    resident_clusters: int

    def tables(self, groups: RowGroups) -> list[jax.Array]:
        """The table, or none for a dense product."""
        return [make_table(groups, request=self.table(clears=True))] if groups else []

    def table(self, *, clears: bool) -> TableRequest:
        assert self.held
        return TableRequest(self.rows, self.held, self.tiles_across, self.tile_rows, clears=clears)

    @property
    def clusters(self) -> int:
        return min(self._most_strips * self.tiles_across * self._last_parts, self.resident_clusters)

    @property
    def streams_weights(self) -> bool:
        """Whether nearly all weights meet one strip, and so should be the first to leave L2."""
        return self.rows <= (12 * self.listed if self.held else self.tile_rows)

    @property
    def granule_range(self) -> tuple[int, int]:
        """The least and the most granules in a tile."""
        granules = ceil_div(self.rows, self.granule)
        if self.held:
            return 1, min(granules, self.tile_rows // self.granule)
        strips = self._most_strips
        return granules // strips // self._last_parts, ceil_div(granules, strips)

    def fields(self, tables: Sequence[Buffer]) -> dict[str, object]:
        """A product's `table` and `strips`."""
        schedule = {
            "strips": {
                "tile_rows": self.tile_rows,
                "granule": self.granule,
                "tiles_across": self.tiles_across,
                "raster_rows": _GROUPED_RASTER_ROWS if self.held else _DENSE_RASTER_ROWS,
            },
            "rows": self.rows,
            "whole_tiles": self._most_strips * self.tiles_across - self._last_wave,
            "last_parts": self._last_parts,
        }
        return {
            "table": tables[0] if tables else None,
            "strips": {"schedule": schedule, "spans": span_count(tables[0]) if tables else 0},
        }

    @property
    def _most_strips(self) -> int:
        """Each boundary between spans may add one."""
        boundaries = self.held + 1 if self.held else 0
        return min(ceil_div(self.rows, self.tile_rows) + boundaries, self.rows)

    @property
    def _last_wave(self) -> int:
        return self._most_strips * self.tiles_across % self.resident_clusters

    @property
    def _last_parts(self) -> int:
        if self.held or not self._last_wave:
            return 1
        granules = ceil_div(self.rows, self.granule) // self._most_strips
        return min(self.resident_clusters // self._last_wave, granules, _MOST_PARTS)
