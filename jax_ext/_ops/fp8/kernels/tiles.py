"""Chooses the tiles of fp8 products, and describes them to the kernels."""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Self

from jax_ext._base.devices import free_multiprocessors
from jax_ext._base.numerics import ceil_div
from jax_ext._gemm import dense, search
from jax_ext._gemm.config import PANEL, Problem, Tiling
from jax_ext._gemm.strips import Strips, likely_strips
from jax_ext._kernel.buffer import Buffer
from jax_ext._ops.fp8.formats import BLOCK

TILES = [(128, 256), (128, 192), (128, 128), (64, 128), (64, 64)]
# With 192 columns, their scales would not fit in registers.
GRADIENT_TILES = [tile for tile in TILES if tile[1] != 192]
DENSE_TILES = [*TILES, (128, 64), (64, 32)]
CLUSTERS = [(1, 1), (2, 1), (1, 2)]
_MOST_STREAM_K_WAVES = 3  # With more, it was slower wherever the estimate preferred it.


def as_problem(rows: int, columns: int, steps: int, batches: int = 1) -> Problem:
    return Problem(rows, columns, steps * PANEL, batches, transpose_b=True, is_block_scaled=True)


def dense_tilings(problem: Problem, tiles: Sequence[tuple[int, int]] = DENSE_TILES) -> list[Tiling]:
    return [
        x
        for x in search.candidates(problem, free_multiprocessors())
        if x[:2] in tiles
        and x[2:4] in CLUSTERS
        and not (x.stream_k and x.waves(problem, free_multiprocessors()) > _MOST_STREAM_K_WAVES)
    ]


def dense_tiles(problem: Problem, tiling: Tiling) -> dict[str, object]:
    """A kernel's `DenseTiles`. The last tile moves inwards by whole runs of one scale."""
    fields = dense.tiles(problem, tiling, tiling.raster_rows(problem, free_multiprocessors()))
    run = math.gcd(tiling.n, BLOCK)
    return fields | {"last_column": max(0, run * ceil_div(problem.n, run) - tiling.n)}


class DenseTiles(NamedTuple):
    problem: Problem
    tiling: Tiling

    @classmethod
    def choose(cls, problem: Problem, among: Iterable[Tiling]) -> Self:
        return cls(problem, search.choose_tiling(problem, free_multiprocessors(), among))

    @property
    def clusters(self) -> int:
        return self.tiling.clusters(self.problem, free_multiprocessors())

    @property
    def streams_weights(self) -> bool:
        return self.tiling.cluster_tiles(self.problem)[0] == 1

    def fields(self) -> dict[str, object]:
        shared = dense.shared_tiles(*self, free_multiprocessors())
        return {"all": dense_tiles(*self), "shared": shared}


class StripTiles(NamedTuple):
    problem: Problem  # Of all rows.
    tiling: Tiling
    strips: Strips

    @classmethod
    def choose(
        cls,
        problem: Problem,
        groups: tuple[int, int | None],
        tiles: Iterable[tuple[int, int]] = TILES,
        granule: int = PANEL,
        tiling: Tiling | None = None,
    ) -> Self:
        """`groups` are those listed and those held, as in `Strips`."""
        rows, ways = problem.m, {}
        for m, n in tiles:
            # Sharing the weights saves more loads, but doubles the rows that a last strip wastes.
            if groups[0] == 1 and rows > 2 * m:
                way = Tiling(m, n, cluster_m=2)
            else:
                way = Tiling(m, n, cluster_n=1 + (rows >= m and ceil_div(problem.n, n) % 2 == 0))
            count, height = likely_strips(rows, groups[0], m * way.cluster_m)
            ways[way] = problem._replace(m=height, batches=count), way
        tiling = tiling or search.fastest(ways, free_multiprocessors())
        across = tiling.cluster_tiles(problem)[1]
        resident = tiling.resident_clusters(free_multiprocessors())
        strips = Strips(rows, *groups, tiling.m * tiling.cluster_m, granule, across, resident)
        return cls(problem, tiling, strips)

    @property
    def clusters(self) -> int:
        return self.strips.clusters

    @property
    def streams_weights(self) -> bool:
        return self.strips.streams_weights

    def fields(self, tables: Sequence[Buffer], columns: int) -> dict[str, object]:
        """A kernel's `RowStrips`."""
        return {**self.strips.fields(tables), "columns": columns, "steps": self.problem.steps}
