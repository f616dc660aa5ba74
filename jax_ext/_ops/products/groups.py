"""Groups of rows: their arguments, their meaning in `lax`'s terms, and their table on the GPU.

A product's `groups` are its last operands: none if it is dense, else the int32 sizes, and then the
offset if it has one.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_ext import _types
from jax_ext._buffer import Buffer
from jax_ext._compiler.headers import KERNELS
from jax_ext._kernel import kernel
from jax_ext._launch import Builtin, Launch
from jax_ext._ops.products.operands import as_int32, int_struct
from jax_ext._ops.sharding.splits import Subscripts

type Groups = Sequence[jax.Array]

_MAX_HELD = 1024  # The threads of the block that makes the table.


def checked(
    operation: str, arrays: Mapping[str, jax.Array], layout: str, sizes: Any, offset: Any
) -> Groups:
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
        _types.check_unsplit(f"{operation}'s {name}", array, 0)
    return _checked_groups(operation, sizes, offset, weights_name, len(weights))


def subscripts(operands: Sequence[str], result: str, groups: Groups) -> Subscripts:
    """Rows are m and groups are g. Each device needs all of both, and of the sizes."""
    return Subscripts((*operands, *["s", ""][: len(groups)]), result, "mgs")


def like_one_group(rows: jax.Array, weights: jax.Array, *, out_sharding: Any) -> jax.Array:
    """A dense product that is sharded as the grouped one is."""
    return jnp.matmul(rows, weights.sum(0, weights.dtype), out_sharding=out_sharding)


def _checked_groups(operation: str, sizes: Any, offset: Any, weights: str, held: int) -> Groups:
    sizes = as_int32(operation, "group_sizes", sizes)
    if sizes.ndim != 1:
        raise TypeError(
            f"{operation}'s group_sizes has shape {sizes.shape}, but must be a vector; "
            "use jax.vmap for a batch"
        )
    counts = f"{operation}'s group_sizes lists {sizes.size} groups and {weights} holds {held}"
    if offset is None:
        if sizes.size != held:
            raise TypeError(f"{counts}; make them equal, or pass group_offset")
        return [sizes]
    if sizes.size < held:
        raise TypeError(f"{counts}; with group_offset, list the sizes of all groups")
    offset = as_int32(operation, "group_offset", offset)
    if offset.shape not in [(), (1,)]:
        raise TypeError(f"{operation}'s group_offset has shape {offset.shape}; pass one integer")
    return [sizes, offset.reshape(())]


def with_lax(
    product: Callable[..., jax.Array], by_row: Sequence[jax.Array], groups: Groups, held: int
) -> jax.Array:
    """Calls `product(*by_row, sizes)` as `lax` needs it: sizes that fit, from the first row on.

    It returns a matrix with the same rows, or one matrix for each group.
    """
    sizes, *offset = groups
    rows = by_row[0].shape[0]
    counts = jnp.pad(jnp.clip(sizes, 0, rows), (1, 0)).astype(np.uint32)
    bounds = lax.associative_scan(lambda a, b: jnp.minimum(a + b, rows), counts).astype(np.int32)
    if offset:
        first = jnp.clip(offset[0], -held, sizes.size)
        bounds = bounds[jnp.clip(first + jnp.arange(held + 1), 0, sizes.size)]
        by_row = [jnp.roll(x, -bounds[0], 0) for x in by_row]
    result = product(*by_row, jnp.diff(bounds))
    if result.ndim == 3:
        return result
    # lax multiplies the other rows by zero, which lets NaN in the weights through.
    result = jnp.where(
        jnp.arange(rows, dtype=np.int32)[:, None] < bounds[-1] - bounds[0], result, 0
    )
    return jnp.roll(result, bounds[0], 0) if offset else result


def why_no_table(held: int) -> str | None:
    return f"the kernel takes up to {_MAX_HELD} groups, not {held}" if held > _MAX_HELD else None


def segment_count(table: Buffer) -> int:
    return table.shape[0] - 1


@kernel(KERNELS / "group_table.cu", name="jax_ext_group_table")
def make_table(
    groups: Sequence[Buffer],
    *,
    rows: int,
    held: int,
    tiles_across: int,
    tile_rows: int = 0,
    long_rows: int = 0,
) -> Launch:
    """The `GroupTable` of ffi/kernels/gemm/groups.h. A product updates it as it claims tiles.

    The product cuts groups into strips of `tile_rows`. Without those it contracts whole groups,
    and starts with those of `long_rows` or more.
    """
    # A counter, the groups, the rows before and after them if the product keeps rows, and the end.
    table = Buffer((1 + held + (2 if tile_rows else 0) + 1, 4), np.int32)
    problem = int_struct(
        rows=rows,
        listed_groups=groups[0].size,
        held_groups=held,
        tile_rows=tile_rows,
        tiles_across=tiles_across,
        long_rows=long_rows,
    )
    return Builtin(
        method=f"a table of {held} groups",
        args=[groups[0], groups[-1], table, problem],
        outputs=table,
        grid=1,
        block=held + -held % 32,
        constants={"HAS_OFFSET": len(groups) == 2, "CONTRACTS_ROWS": not tile_rows},
    )
