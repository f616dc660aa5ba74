"""Launches ffi/kernels/ragged_dot/ragged_dot.cu, which `gated_matmul` uses too."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import jax

from jax_ext._base.devices import multiprocessor_count
from jax_ext._base.numerics import DType, ceil_div
from jax_ext._compiler.headers import KERNELS
from jax_ext._gemm import launch as gemm
from jax_ext._gemm.config import PANEL, Tiling
from jax_ext._gemm.groups import RowGroups
from jax_ext._gemm.strips import Strips
from jax_ext._kernel.buffer import Buffer
from jax_ext._kernel.decorator import kernel
from jax_ext._kernel.launch import Launch, int_struct

# The values of the kernel's `Activation`.
_ACTIVATIONS = [None, "silu", "gelu", "relu"]
_TILE_ROWS = (64, 128, 256)


class GroupedParams(NamedTuple):
    dtype: DType
    transpose_weights: bool = False
    activation: str | None = None
    keep_factors: bool = False  # Also returns the two products that a gate combines.
    precision: str | None = None  # For the `lax` route.

    @property
    def block_columns(self) -> int:
        return PANEL if self.activation else 2 * PANEL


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


def choose_row_tiling(
    rows: int, groups: int, blocks_across: int, multiprocessors: int
) -> RowTiling:
    """A lower tile has more stages, and makes more tiles. So it is only as tall as pays."""
    likely_most = min(rows, 4 * rows / groups)
    tile_rows = _TILE_ROWS[0]
    for taller in _TILE_ROWS[1:]:
        blocks = max(ceil_div(rows, taller), groups) * blocks_across
        if likely_most > tile_rows and blocks > multiprocessors / 2:
            tile_rows = taller
    return RowTiling(tile_rows, min(2, blocks_across))


def multiply_rows(
    x: jax.Array,
    weights: Sequence[jax.Array],
    groups: RowGroups,
    params: GroupedParams,
    tiling: RowTiling | None = None,
) -> list[jax.Array]:
    """`weights` holds one array, or with an activation the gate's and the other."""
    rows, columns = x.shape[0], weights[0].shape[-2 if params.transpose_weights else -1]
    blocks_across = ceil_div(columns, params.block_columns)
    listed = groups[0].size if groups else 1
    tiling = tiling or choose_row_tiling(rows, listed, blocks_across, multiprocessor_count())
    strips = Strips(
        rows,
        listed,
        len(weights[0]) if groups else None,
        tiling.rows,
        # The kernel has a loop for each width, and a 32-bit result makes those long.
        granule=32 if params.dtype.itemsize == 2 else 64,
        tiles_across=ceil_div(blocks_across, tiling.cluster),
        resident_clusters=tiling.transposed.resident_clusters(multiprocessor_count()),
    )
    results, _ = (_launch_gated if params.activation else _launch)(
        gemm.with_aligned_rows(x),
        [gemm.with_aligned_rows(w) for w in weights],
        strips.tables(groups),
        params=params,
        columns=columns,
        strips=strips,
        tiling=tiling,
    )
    return [padded[:, :columns] for padded in results]


def _describe(
    x: Buffer,
    weights: Sequence[Buffer],
    tables: Sequence[Buffer],
    *,
    params: GroupedParams,
    columns: int,
    strips: Strips,
    tiling: RowTiling,
) -> Launch:
    shape = (strips.rows, gemm.aligned(columns, params.dtype))
    results = [Buffer(shape, params.dtype) for _ in range(3 if params.keep_factors else 1)]
    has_lone_tile = ceil_div(columns, params.block_columns) % tiling.cluster > 0
    table, fields = strips.arguments(tables)
    problem = int_struct(
        **fields,
        steps=ceil_div(x.shape[1], PANEL),
        columns=shape[1],
        last_column=gemm.last_corner(columns, params.block_columns),
        lone_tile=strips.tiles_across - 1 if has_lone_tile else -1,
    )
    maps = [
        gemm.operand_map(x, tiling.box_rows),
        *(gemm.operand_map(weights[i], PANEL) for i in (0, -1)),
    ]
    least, most = strips.granule_range
    launch = gemm.launch(
        tiling.transposed,
        strips.clusters,
        [*maps, gemm.result_map(results[0]), *(results * 3)[:3], table, problem],
        (results, tables),
        IN=x.dtype,
        OUT=params.dtype,
        GROUPED=bool(tables),
        ACTIVATION=_ACTIVATIONS.index(params.activation),
        KEEP_FACTORS=params.keep_factors,
        WEIGHTS_TRANSPOSED=params.transpose_weights,
        WEIGHTS_READ_ONCE=strips.streams_weights,
        GRANULE=strips.granule,
        LEAST_GRANULES=max(1, least // 2) if has_lone_tile else least,
        MOST_GRANULES=most,
        BOX_ROWS=tiling.box_rows,
    )
    return dataclasses.replace(launch, method=f"transposed {launch.method}")


# Two names, so that a profile tells the operations apart.
_launch, _launch_gated = (
    kernel(KERNELS / "ragged_dot/ragged_dot.cu", name=name, options=[f"-DENTRY={name}"])(_describe)
    for name in ["jax_ext_ragged_dot", "jax_ext_gated_matmul"]
)
