"""Rows times their group's weights, transposed or not, or a contraction over each group's rows.

That family holds its own derivatives, so none needs a copy.
"""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_ext._base.numerics import DType, at_least_float32, ceil_div, search_sorted
from jax_ext._gemm import groups as grouping
from jax_ext._gemm import mixed

_MOST_TILE_ROWS = 512


class RaggedDotParams(NamedTuple):
    held: int  # The groups of the weights, or of the result if it contracts rows.
    dtype: DType
    precision: Any = None
    transpose_weights: bool = False
    contract_rows: bool = False


def results(a: Any, b: Any, *_: Any, params: RaggedDotParams) -> list[jax.ShapeDtypeStruct]:
    if params.contract_rows:
        return [jax.ShapeDtypeStruct((params.held, a.shape[1], b.shape[1]), params.dtype)]
    columns = b.shape[1 if params.transpose_weights else 2]
    return [jax.ShapeDtypeStruct((a.shape[0], columns), params.dtype)]


class _Tile(NamedTuple):
    group: jax.Array
    start: jax.Array  # It moves inwards at the edge.
    is_own: jax.Array  # A column: which of its rows count.
    is_first: jax.Array  # Of its group.


def _tiles(bounds: jax.Array, rows: int, height: int) -> _Tile:
    """As many as any sizes can need. Those left over are the last group's, and have no rows."""
    counts = (jnp.diff(bounds) + (height - 1)) // height
    ends = jnp.cumsum(counts, dtype=np.int32)
    index = jnp.arange(min(rows, rows // height + len(counts)), dtype=np.int32)
    group = search_sorted(ends[:-1], index)
    within = index - (ends - counts)[group]
    first = bounds[group] + jnp.minimum(within, counts[group]) * height
    start = jnp.minimum(first, rows - height)
    row = start[:, None] + jnp.arange(height, dtype=np.int32)[None]
    is_own = (first[:, None] <= row) & (row < bounds[group + 1, None])
    return _Tile(group, start, is_own[..., None], within == 0)


def ragged_with_lax(
    a: jax.Array, b: jax.Array, *groups: jax.Array, params: RaggedDotParams
) -> list[jax.Array]:
    """One tile of a group's rows after another.

    `lax.ragged_dot` multiplies all rows by every matrix, and lets NaN in one reach all rows.
    """
    a, b, dtype = mixed.widened(a, b, params.dtype)
    bounds = grouping.bounds(groups, len(a), params.held)
    result = jnp.zeros_like(a, params.dtype, results(a, b, params=params)[0].shape)
    if not (a.size and b.size and result.size):
        return [result]
    height = min(ceil_div(len(a), params.held), _MOST_TILE_ROWS)
    tiles = _tiles(bounds, len(a), height)

    def times(spec: str, a: jax.Array, b: jax.Array, dtype: DType) -> jax.Array:
        return jnp.einsum(spec, a, b, precision=params.precision, preferred_element_type=dtype)

    def rows_of(x: jax.Array, tile: _Tile) -> jax.Array:
        return lax.dynamic_slice_in_dim(x, tile.start, height)

    def contract_rows(sums: tuple[jax.Array, jax.Array], tile: _Tile) -> tuple[Any, None]:
        y, total = sums
        left, right = (
            jnp.where(tile.is_own, rows_of(x, tile), np.zeros((), x.dtype)) for x in (a, b)
        )
        term = times("mk,mn->kn", left, right, total.dtype)
        total = jnp.where(tile.is_first, term, total + term)
        return (
            lax.dynamic_update_index_in_dim(y, total.astype(y.dtype), tile.group, 0),
            total,
        ), None

    def keep_rows(y: jax.Array, tile: _Tile) -> tuple[jax.Array, None]:
        spec = "mk,nk->mn" if params.transpose_weights else "mk,kn->mn"
        found = times(spec, rows_of(a, tile), b[tile.group], dtype).astype(y.dtype)
        merged = jnp.where(tile.is_own, found, rows_of(y, tile))
        return lax.dynamic_update_slice_in_dim(y, merged, tile.start, 0), None

    if not params.contract_rows:
        return [lax.scan(keep_rows, result, tiles)[0]]
    wide = at_least_float32(dtype) if jnp.issubdtype(dtype, np.floating) else dtype
    return [lax.scan(contract_rows, (result, jnp.zeros_like(result[0], wide)), tiles)[0][0]]
