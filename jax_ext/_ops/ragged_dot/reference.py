"""Rows times their group's weights, transposed or not, or a contraction over each group's rows.

That family holds its own derivatives, so none needs a copy.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_ext._base.numerics import DType
from jax_ext._gemm import groups as grouping
from jax_ext._gemm import mixed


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


def ragged_with_lax(
    a: jax.Array, b: jax.Array, *groups: jax.Array, params: RaggedDotParams
) -> list[jax.Array]:
    """One group after another. `lax.ragged_dot` would let NaN in one's weights reach all rows."""
    a, b, dtype = mixed.widened(a, b, params.dtype)
    bounds = grouping.bounds(groups, len(a), params.held)
    rows = jnp.arange(len(a), dtype=np.int32)[:, None]

    def times(spec: str, a: jax.Array, b: jax.Array) -> jax.Array:
        y = jnp.einsum(spec, a, b, precision=params.precision, preferred_element_type=dtype)
        return y.astype(params.dtype)

    def contract_rows(span: tuple[jax.Array, jax.Array]) -> jax.Array:
        inside = (span[0] <= rows) & (rows < span[1])
        return times("mk,mn->kn", *(jnp.where(inside, x, jnp.zeros_like(x)) for x in (a, b)))

    def keep_rows(y: jax.Array, group: Sequence[jax.Array]) -> tuple[jax.Array, None]:
        first, end, weights = group
        own = times("mk,nk->mn" if params.transpose_weights else "mk,kn->mn", a, weights)
        return jnp.where((first <= rows) & (rows < end), own, y), None

    if params.contract_rows:
        return [lax.map(contract_rows, (bounds[:-1], bounds[1:]))]
    zeros = jnp.zeros_like(a, params.dtype, results(a, b, params=params)[0].shape)
    return [lax.scan(keep_rows, zeros, (bounds[:-1], bounds[1:], b))[0]]
