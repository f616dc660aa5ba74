"""A product, and then a program of it and further operands, one after the other."""

import string
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding

from jax_ext._base.numerics import DType, search_sorted
from jax_ext._dispatch.primitives import Results
from jax_ext._dispatch.sharding.explicit import sharding_of
from jax_ext._gemm import groups as grouping
from jax_ext._gemm.epilogue.program import Program
from jax_ext._gemm.groups import RowGroups
from jax_ext._ops.matmul.reference import MatmulParams
from jax_ext._ops.matmul.reference import with_lax as matmul_with_lax
from jax_ext._ops.matmul.rules import bind_matmul
from jax_ext._ops.ragged_dot.reference import RaggedDotParams, ragged_with_lax
from jax_ext._ops.ragged_dot.rules import bind_ragged_dot

FLOAT32 = np.dtype(np.float32)


class GemmParams(NamedTuple):
    """The operands are a, b, the views, and any groups. The first of a's dimensions is A."""

    program: Program
    views: tuple[str, ...]  # Each one's letters: of a's leading dimensions or else g, and n.
    transpose_b: bool
    precision: str | None
    packs: bool = False  # The last two results are one array, of shape (..., 2, N).

    def packed(self, results: Sequence[jax.Array]) -> Results:
        return [*results[:-2], jnp.stack(results[-2:], -2)] if self.packs else [*results]

    def split(self, rest: Sequence[Any]) -> tuple[Sequence[Any], Sequence[Any]]:
        """The operands after b, as the views and the groups."""
        return rest[: len(self.views)], rest[len(self.views) :]

    def columns(self, b: Any) -> int:
        return int(b.shape[-2 if self.transpose_b else -1])

    def dense(self, a: Any, dtype: DType = FLOAT32) -> MatmulParams:
        rows, weights = row_letters(a), "nk" if self.transpose_b else "kn"
        return MatmulParams(rows + "k", weights, rows + "n", dtype, self.precision)

    def grouped(self, b: Any, dtype: DType = FLOAT32) -> RaggedDotParams:
        return RaggedDotParams(len(b), dtype, self.precision, self.transpose_b)


def row_letters(a: Any) -> str:
    return string.ascii_uppercase[: a.ndim - 1]


def results(a: Any, b: Any, *_: Any, params: GemmParams) -> list[jax.ShapeDtypeStruct]:
    rows, columns = a.shape[:-1], params.columns(b)
    types = [jax.ShapeDtypeStruct((*rows, columns), dtype) for dtype in params.program.dtypes]
    return [*types[:-2], types[-1].update(shape=(*rows, 2, columns))] if params.packs else types


def product(
    a: jax.Array,
    b: jax.Array,
    groups: RowGroups,
    params: GemmParams,
    sharding: NamedSharding | None = None,
    dtype: DType = FLOAT32,
) -> jax.Array:
    """By a kernel without an epilogue."""
    if groups:
        return bind_ragged_dot(a, b, groups, params.grouped(b, dtype), sharding)
    return bind_matmul(a, b, params.dense(a, dtype), sharding)


def rows_of_groups(groups: RowGroups, rows: int, held: int) -> tuple[jax.Array, jax.Array]:
    """Each row's group among those held, and as a column whether it has one."""
    bounds = grouping.bounds(groups, rows, held)
    row = jnp.arange(rows, dtype=np.int32)
    group = search_sorted(bounds[1:-1], row)
    return group, ((bounds[0] <= row) & (row < bounds[-1]))[:, None]


def spread(view: jax.Array, letters: str, whole: str, group: jax.Array | None = None) -> jax.Array:
    """With the result's rank, whose letters are `whole`."""
    if group is not None and "g" in letters:
        view, letters = by_row(view, group), letters.replace("g", "A")
    return jnp.expand_dims(view, [dim for dim, x in enumerate(whole) if x not in letters])


def by_row(of_groups: jax.Array, group: jax.Array) -> jax.Array:
    aval = jax.typeof(of_groups)
    if not len(of_groups):
        return jnp.zeros_like(of_groups, shape=(len(group), *aval.shape[1:]))
    return of_groups.at[group].get(mode="clip", out_sharding=sharding_of(aval))


def finish(
    y: jax.Array, views: Results, groups: RowGroups, held: int, params: GemmParams
) -> Results:
    """The epilogue of the product `y`."""
    return on_rows(y, views, params, *(rows_of_groups(groups, len(y), held) if groups else ()))


def on_rows(
    y: jax.Array,
    views: Results,
    params: GemmParams,
    group: jax.Array | None = None,
    is_held: jax.Array | None = None,
) -> Results:
    whole = row_letters(y) + "n"
    inputs = [spread(*pair, whole, group) for pair in zip(views, params.views, strict=True)]
    found = params.program.evaluate([y, *inputs])
    return params.packed(
        found if is_held is None else [jnp.where(is_held, x, np.zeros((), x.dtype)) for x in found]
    )


def with_lax(a: jax.Array, b: jax.Array, *rest: jax.Array, params: GemmParams) -> Results:
    views, groups = params.split(rest)
    if groups:
        (y,) = ragged_with_lax(a, b, *groups, params=params.grouped(b))
    else:
        (y,) = matmul_with_lax(a, b, params=params.dense(a))
    return finish(y, views, groups, len(b), params)
