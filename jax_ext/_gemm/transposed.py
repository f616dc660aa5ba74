"""The host's side of <jax_ext/gemm/transposed.cuh>."""

import dataclasses
import enum
from collections.abc import Sequence
from typing import NamedTuple, Self

import jax

from jax_ext._base.devices import multiprocessor_count
from jax_ext._base.numerics import ceil_div
from jax_ext._gemm import launch as gemm
from jax_ext._gemm.config import PANEL, Problem, Tiling
from jax_ext._gemm.groups import RowGroups
from jax_ext._gemm.search import fastest
from jax_ext._gemm.strips import Strips, likely_strips
from jax_ext._kernel.buffer import Buffer
from jax_ext._kernel.launch import Builtin
from jax_ext._kernel.tensor_map import TensorMap

# The rows, the weights and the tables.
type Operands[T] = tuple[T | gemm.Gathered[T], Sequence[T], Sequence[T]]

_TILE_ROWS = (64, 128, 256)
_GRANULE = 32


class Weights(enum.IntEnum):
    """What a launch multiplies its rows by. Transposed weights have K last."""

    ONE = 0
    PAIR = 1  # For two results: two arrays, or one of shape (..., K, 2, N).
    INTERLEAVED = 2  # Likewise, in one array (..., K, 2 * N) whose columns take turns.
    SUMMED = 3  # Two arrays, for the sum of their products with rows of shape (M, 2, K).

    @property
    def block_columns(self) -> int:
        return PANEL if self in (Weights.PAIR, Weights.INTERLEAVED) else 2 * PANEL


class RowProblem(NamedTuple):
    rows: int
    columns: int  # Of one result.
    k: int
    listed: int = 1  # The groups that share the rows.
    held: int | None = None  # The groups of the weights, or None if the product is dense.
    transpose_weights: bool = False
    weights: Weights = Weights.ONE
    gathers: bool = False

    @property
    def blocks_across(self) -> int:
        return ceil_div(self.columns, self.weights.block_columns)

    @property
    def steps(self) -> int:
        return ceil_div(self.k, PANEL) * (2 if self.weights == Weights.SUMMED else 1)


class RowTiling(NamedTuple):
    rows: int  # The most in a block's tile.
    cluster: int  # Blocks that share them.
    stacked: int = 1  # Blocks that share the weights. Gathered rows cannot be shared.

    @property
    def box_rows(self) -> int:
        """Of one copy. Few rows should not wait for many, nor many for a long line of copies."""
        return 16 if self.rows == _TILE_ROWS[0] else 32

    @property
    def transposed(self) -> Tiling:
        """As the kernel sees it: its M is the result's columns."""
        return Tiling(2 * PANEL, self.rows, self.cluster, self.stacked)


def choose_row_tiling(problem: RowProblem) -> RowTiling:
    """A lower tile has more stages and makes more tiles, but reads the weights more often."""
    ways, rows, groups, across = {}, problem.rows, problem.listed, problem.blocks_across
    for tiling in (RowTiling(x, min(2, across)) for x in _TILE_ROWS):
        strips, height = likely_strips(rows, groups, tiling.rows)
        if groups > 1 and strips * across <= multiprocessor_count():
            height = min(rows, tiling.rows)  # One wave takes as long as its tallest strip.
        tile = tiling.transposed._replace(n=_GRANULE * ceil_div(height, _GRANULE))
        dense = Problem(across * tile.m, height, problem.steps * PANEL, strips, 1, True, True)
        ways[tiling] = dense, tile
    best = fastest(ways, multiprocessor_count())
    if problem.gathers:
        return RowTiling(best.rows, 1, 2 if rows > groups * _TILE_ROWS[-1] else 1)
    return best


class Transposed(NamedTuple):
    """A launch of the transposed main loop, with any epilogue."""

    problem: RowProblem
    strips: Strips
    tiling: RowTiling

    @classmethod
    def choose(
        cls,
        x: jax.Array,
        w: jax.Array,
        groups: RowGroups,
        transpose_weights: bool,
        *,
        weights: Weights = Weights.ONE,
        granule: int = _GRANULE,
        tiling: RowTiling | None = None,
    ) -> Self:
        counts = (groups[0].size, len(w)) if groups else (1, None)
        sides = len(x), w.shape[-2 if transpose_weights else -1], x.shape[1]
        return cls.of(RowProblem(*sides, *counts, transpose_weights, weights), granule, tiling)

    @classmethod
    def of(
        cls, problem: RowProblem, granule: int = _GRANULE, tiling: RowTiling | None = None
    ) -> Self:
        tiling = tiling or choose_row_tiling(problem)
        strips = Strips(
            problem.rows,
            problem.listed,
            problem.held,
            tiling.rows * tiling.stacked,
            granule * tiling.stacked,
            tiles_across=ceil_div(problem.blocks_across, tiling.cluster),
            resident_clusters=tiling.transposed.resident_clusters(multiprocessor_count()),
        )
        return cls(problem, strips, tiling)

    @property
    def columns(self) -> int:
        return self.problem.columns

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
        (x, weights, tables), (problem, strips, tiling) = operands, self
        has_lone_tile = problem.blocks_across % tiling.cluster > 0
        if problem.weights == Weights.PAIR and len(weights) == 1:
            maps = [_half(weights[0], which, problem.transpose_weights) for which in (0, 1)]
        else:
            maps = [gemm.operand_map(w, PANEL) for w in weights]
        product = {
            "x": gemm.rows_of(x, tiling.box_rows),
            "weights": maps[0],
            "second_weights": maps[-1],
            **strips.fields(tables),
            "steps": problem.steps,
            "columns": problem.columns,
            "last_column": gemm.last_corner(problem.columns, problem.weights.block_columns),
            "lone_tile": strips.tiles_across - 1 if has_lone_tile else -1,
        }
        least, most = strips.granule_range
        reading = gemm.Reading(
            weights[0].dtype,
            (problem.transpose_weights, True),
            (strips.streams_weights, False),
            gathers=problem.gathers,
        )
        launch = gemm.launch(
            tiling.transposed,
            reading,
            strips.clusters,
            [product, *args],
            (outputs, tables),
            GEMM_GROUPED=bool(tables),
            GEMM_WEIGHTS=int(problem.weights),
            GEMM_GRANULE=strips.granule // tiling.stacked,
            GEMM_LEAST_GRANULES=max(1, least // 2) if has_lone_tile else least,
            GEMM_MOST_GRANULES=most,
            GEMM_BOX_ROWS=tiling.box_rows,
            **constants,
        )
        return dataclasses.replace(launch, method=f"transposed {launch.method}")


def _half(packed: Buffer, which: int, is_transposed: bool) -> TensorMap:
    groups, outer, inner, columns = (1, *packed.shape)[-4:]
    rows = inner if is_transposed else outer
    return TensorMap(
        packed,
        (1, PANEL, PANEL),
        shape=(groups, rows, columns),
        strides=(rows * 2 * columns, columns if is_transposed else 2 * columns, 1),
        offset=which * columns * (rows if is_transposed else 1),
        swizzle=128,
    )
