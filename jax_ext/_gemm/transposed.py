"""The host's side of <jax_ext/gemm/transposed.cuh>."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple, Self

import jax

from jax_ext._base.devices import free_multiprocessors
from jax_ext._base.numerics import ceil_div
from jax_ext._gemm import launch as gemm
from jax_ext._gemm.config import PANEL, Problem, Tiling
from jax_ext._gemm.groups import RowGroups
from jax_ext._gemm.search import fastest
from jax_ext._gemm.strips import Strips, likely_strips
from jax_ext._kernel.buffer import Buffer
from jax_ext._kernel.launch import Builtin

# The rows, the weights and the tables. A pair of products has two arrays of weights, or one of
# shape (..., K, 2, N). A sum of two products has two arrays, and rows of shape (M, 2, K).
type Operands[T] = tuple[T, Sequence[T], Sequence[T]]

type Shaped = jax.Array | jax.ShapeDtypeStruct

_TILE_ROWS = (64, 128, 256)
_GRANULE = 32


class RowTiling(NamedTuple):
    rows: int  # The most in a tile.
    cluster: int  # Blocks that share them.

    @property
    def box_rows(self) -> int:
        """Of one copy. Few rows should not wait for many, nor many for a long line of copies."""
        return 16 if self.rows == _TILE_ROWS[0] else 32

    @property
    def transposed(self) -> Tiling:
        """As the kernel sees it: its M is the result's columns."""
        return Tiling(2 * PANEL, self.rows, self.cluster)


def choose_row_tiling(rows: int, groups: int, blocks_across: int, k: int) -> RowTiling:
    """A lower tile has more stages and makes more tiles, but reads the weights more often."""
    ways = {}
    for tiling in (RowTiling(x, min(2, blocks_across)) for x in _TILE_ROWS):
        strips, height = likely_strips(rows, groups, tiling.rows)
        if groups > 1 and strips * blocks_across <= free_multiprocessors():
            height = min(rows, tiling.rows)  # One wave takes as long as its tallest strip.
        tile = tiling.transposed._replace(n=_GRANULE * ceil_div(height, _GRANULE))
        ways[tiling] = Problem(blocks_across * tile.m, height, k, strips, 1, True, True), tile
    return fastest(ways, free_multiprocessors())


class Transposed(NamedTuple):
    """A launch of the transposed main loop, with any epilogue."""

    columns: int
    block_columns: int
    transpose_weights: bool
    strips: Strips
    tiling: RowTiling

    @classmethod
    def choose(
        cls,
        x: Shaped,
        weights: Shaped,
        groups: Sequence[Shaped],
        transpose_weights: bool,
        *,
        products: int = 1,
        granule: int = _GRANULE,
        tiling: RowTiling | None = None,
        likely: int = 0,
    ) -> Self:
        """`likely` is how many of the rows have a group, if not all."""
        rows, columns = x.shape[0], weights.shape[-2 if transpose_weights else -1]
        block_columns = 2 * PANEL // products
        blocks_across = ceil_div(columns, block_columns)
        listed = groups[0].size if groups else 1
        tiling = tiling or choose_row_tiling(likely or rows, listed, blocks_across, x.size // rows)
        strips = Strips(
            rows,
            listed,
            weights.shape[0] if groups else None,
            tiling.rows,
            granule,
            tiles_across=ceil_div(blocks_across, tiling.cluster),
            resident_clusters=tiling.transposed.resident_clusters(free_multiprocessors()),
        )
        return cls(columns, block_columns, transpose_weights, strips, tiling)

    def operands(
        self, x: jax.Array, weights: Sequence[jax.Array], groups: RowGroups
    ) -> Operands[jax.Array]:
        aligned = [gemm.with_aligned_rows(w) for w in weights]
        return gemm.with_aligned_rows(x), aligned, self.strips.tables(groups)

    def launch(
        self,
        operands: Operands[Buffer],
        args: Sequence[object],
        outputs: object,
        **constants: object,
    ) -> Builtin:
        """The kernel takes a `Transposed`, and then `args`. It also returns the tables."""
        (x, weights, tables), strips, tiling = operands, self.strips, self.tiling
        has_lone_tile = ceil_div(self.columns, self.block_columns) % tiling.cluster > 0
        is_paired = self.block_columns == PANEL
        sums = len(weights) == 2 and not is_paired
        if is_paired and len(weights) == 1:
            maps = gemm.half_maps(weights[0])
        else:
            maps = [gemm.operand_map(w, PANEL) for w in weights]
        product = {
            "x": gemm.rows_map(x, tiling.box_rows),
            "weights": maps[0],
            "second_weights": maps[-1],
            **strips.fields(tables),
            "steps": ceil_div(x.shape[-1], PANEL) * (1 + sums),
            "columns": self.columns,
            "last_column": gemm.last_corner(self.columns, self.block_columns),
            "lone_tile": strips.tiles_across - 1 if has_lone_tile else -1,
        }
        least, most = strips.granule_range
        launch = gemm.launch(
            tiling.transposed,
            gemm.Reading(x.dtype, (self.transpose_weights, True), (strips.streams_weights, False)),
            strips.clusters,
            [product, *args],
            (outputs, tables),
            GEMM_GROUPED=bool(tables),
            GEMM_PAIRED=is_paired,
            GEMM_SUMS=sums,
            GEMM_GRANULE=strips.granule,
            GEMM_LEAST_GRANULES=max(1, least // 2) if has_lone_tile else least,
            GEMM_MOST_GRANULES=most,
            GEMM_BOX_ROWS=tiling.box_rows,
            **constants,
        )
        return dataclasses.replace(launch, method=f"transposed {launch.method}")
