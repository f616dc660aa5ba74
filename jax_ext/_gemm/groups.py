"""Groups of rows: their arguments, their meaning in `lax`'s terms, and their table on the GPU.

A product's `groups` are its last operands: none if it is dense, else the int32 sizes, and then the
offset if it has one.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import NamedSharding

from jax_ext import _native
from jax_ext._base.coercion import as_int32
from jax_ext._base.mesh_types import check_unsplit
from jax_ext._base.numerics import ceil_div
from jax_ext._dispatch.sharding import explicit, notation
from jax_ext._dispatch.sharding.splits import Shard
from jax_ext._kernel import faults

type RowGroups = Sequence[jax.Array]
_BAD_SIZES = np.int32(_native.BAD_GROUP_SIZES)


def checked(
    operation: str, arrays: Mapping[str, jax.Array], layout: str, sizes: Any, offset: Any
) -> RowGroups:
    """Checks the rows and the weights in `arrays`, and makes `groups` of the other arguments.

    `layout` names the dimensions of one matrix of weights. Without `sizes` the product is dense.
    """
    (rows_name, rows), (weights_name, weights) = arrays.items()
    shapes = (
        f"{operation}'s {rows_name} has shape {rows.shape} "
        f"and {weights_name} has shape {weights.shape}"
    )
    if sizes is None and (rows.ndim == 0 or weights.ndim != 2):
        raise TypeError(
            f"{shapes}, but they must be (..., K) and ({layout}); reshape them, or pass group_sizes"
        )
    if sizes is not None and (rows.ndim, weights.ndim) != (2, 3):
        raise TypeError(
            f"{shapes}, but with group_sizes they must be (M, K) and (G, {layout}); reshape them"
        )
    if rows.shape[-1] != weights.shape[-2 if layout.startswith("K") else -1]:
        raise TypeError(
            f"{shapes}, but K must be the same in (..., K) and (..., {layout}); check their order"
        )
    if sizes is None:
        if offset is not None:
            raise TypeError(f"{operation} has a group_offset but no group_sizes; pass both")
        return []
    for name, array in arrays.items():
        check_unsplit(f"{operation}'s {name}", array, 0)
    groups = checked_groups(operation, sizes, offset, weights_name, len(weights))
    check_sizes(operation, sizes, len(rows))
    return groups


def check_sizes(operation: str, sizes: Any, rows: int) -> None:
    """Sizes on a device are checked there."""
    if isinstance(sizes, np.ndarray) and (
        sizes.min(initial=0) < 0 or np.any(sizes.sum(-1, dtype=object) > rows)
    ):
        raise ValueError(f"{operation}: {_native.describe_fault(_native.BAD_GROUP_SIZES)}")


def rule(operands: Sequence[str], results: Sequence[str], groups: RowGroups) -> str:
    """From `einsum`'s letters: rows are m and groups are g. Each device needs all the sizes."""
    return notation.spell([*operands, *["_", ""][: len(groups)]], results)


def like_one_group(rows: jax.Array, weights: jax.Array, *, out_sharding: Any) -> jax.Array:
    """A dense product that is sharded as the grouped one is."""
    return jnp.matmul(rows, weights.sum(0, weights.dtype), out_sharding=out_sharding)


def product_sharding(
    operation: str, a: jax.Array, b: jax.Array, is_grouped: bool, out: Any, transpose_b: bool
) -> NamedSharding | None:
    """Of a dense or grouped product on an Explicit mesh, with `jnp.matmul`'s errors."""

    def like(a: jax.Array, b: jax.Array, out_sharding: Any) -> jax.Array:
        plain = like_one_group if is_grouped else jnp.matmul
        return plain(a, b.mT if transpose_b else b, out_sharding=out_sharding)

    return explicit.result_sharding(operation, like, [a, b], out)


def checked_groups(operation: str, sizes: Any, offset: Any, weights: str, held: int) -> RowGroups:
    sizes = as_int32(operation, "group_sizes", sizes)
    if sizes.ndim != 1:
        raise TypeError(
            f"{operation}'s group_sizes has shape {sizes.shape}, but must be a vector; "
            "use jax.vmap for a batch"
        )
    if offset is not None:
        return [sizes, checked_offset(operation, offset, sizes.size, weights, held)]
    if sizes.size != held:
        counts = _counts(operation, sizes.size, weights, held)
        raise TypeError(f"{counts}; make them equal, or pass group_offset")
    return [sizes]


def checked_offset(operation: str, offset: Any, listed: int, weights: str, held: int) -> jax.Array:
    if listed < held:
        counts = _counts(operation, listed, weights, held)
        raise TypeError(f"{counts}; with group_offset, list the sizes of all groups")
    offset = as_int32(operation, "group_offset", offset)
    if offset.shape not in [(), (1,)]:
        raise TypeError(f"{operation}'s group_offset has shape {offset.shape}; pass one integer")
    return offset.reshape(())


def _counts(operation: str, listed: int, weights: str, held: int) -> str:
    return f"{operation}'s group_sizes lists {listed} groups and {weights} holds {held}"


def bounds(groups: RowGroups, rows: int, held: int) -> jax.Array:
    """Where each held group starts, and the last one ends. For the route without a kernel."""
    sizes, *offset = groups
    listed, is_wrong = _listed_bounds(sizes, rows)
    listed += faults.check("a grouped product of jax_ext", is_wrong * _BAD_SIZES)
    if not offset:
        return listed
    first = jnp.clip(offset[0], -held, sizes.size)
    return listed[jnp.clip(first + jnp.arange(held + 1, dtype=np.int32), 0, sizes.size)]


def on_shard(shard: Shard, groups: RowGroups) -> tuple[tuple[jax.Array, ...], int]:
    """`groups` for one device's rows and weights, and the number of those. They may be batched."""
    sizes, *offset = groups
    held = ceil_div(shard.sides["g"], shard.parts.get("g", 1))
    if "m" in shard.parts:
        rows = ceil_div(shard.sides["m"], shard.parts["m"])
        listed, is_wrong = _listed_bounds(sizes, shard.sides["m"])
        own = jnp.diff(jnp.clip(listed - shard.part("m") * rows, 0, rows))
        # Wrong sizes stay wrong, so that the shard's product fails.
        sizes = jnp.where(is_wrong[..., None] == 0, own, np.int32(-1))
    if "g" in shard.parts:
        first = jnp.clip(offset[0], -shard.sides["g"], sizes.shape[-1]) if offset else 0
        offset = [first + shard.part("g") * held]
    return (sizes, *offset), held


def _listed_bounds(sizes: jax.Array, rows: int) -> tuple[jax.Array, jax.Array]:
    """Also 1 if a size is negative or their sum passes the rows, and else 0."""
    ends = jnp.cumulative_sum(sizes, axis=-1, dtype=np.int32, include_initial=True)
    # The first sum that wraps is negative.
    is_wrong = (sizes < 0).any(-1) | ((ends < 0) | (ends > rows)).any(-1)
    return ends, is_wrong.astype(np.int32)
