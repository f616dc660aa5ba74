"""`rotary_qkv`."""

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jax_ext._base.coercion import as_floats, as_int32, integer
from jax_ext._base.mesh_types import check_summed
from jax_ext._base.numerics import at_least_float32
from jax_ext._dispatch.residuals import with_named_results
from jax_ext._dispatch.sharding.explicit import not_reduced
from jax_ext._ops.rms_norm.api import checked_eps
from jax_ext._ops.rotary_qkv.reference import RotaryParams
from jax_ext._ops.rotary_qkv.rules import bind_rotary

_NAME = "rotary_qkv"


@with_named_results
def rotary_qkv(
    qkv: ArrayLike,
    positions: ArrayLike,
    frequencies: ArrayLike,
    *,
    kv_heads: int,
    norm_weights: tuple[ArrayLike, ArrayLike] | None = None,
    eps: float = 1e-6,
) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Splits a fused projection into queries, keys and values, and rotates the first two.

    Feature `i` of a head turns with feature `i + D/2`, as in Hugging Face's Llama and Qwen. Each
    pass is one kernel. It computes in float32, and has first derivatives in reverse mode.

    Args:
      qkv: An array of shape `(..., heads, D)`: the queries, then the keys, then the values.
      positions: Integers that broadcast to `qkv.shape[:-2]`.
      frequencies: The angle of each pair at position 1, of shape `(D/2,)`. It has no gradient.
      kv_heads: The number of keys along the heads' axis, and of values.
      norm_weights: The scales, each `(D,)`, of an RMSNorm of each query and of each key before it
        turns, as in Qwen3.
      eps: That norm's.
    """
    rows, angles = as_floats(_NAME, qkv=qkv, frequencies=frequencies)
    count = integer(f"{_NAME}'s kv_heads", kv_heads)
    if rows.ndim < 2 or angles.ndim != 1 or rows.shape[-1] != 2 * len(angles):
        raise TypeError(
            f"{_NAME}'s qkv and frequencies have shapes {rows.shape} and {angles.shape}, but they "
            "must be (..., heads, D) and (D/2,); reshape them"
        )
    if angles.dtype.itemsize < 4:
        raise TypeError(
            f"{_NAME}'s frequencies is {angles.dtype}, which loses the angles; make it in float32"
        )
    if not 0 < 2 * count < rows.shape[-2]:
        raise ValueError(
            f"{_NAME}'s kv_heads is {count}, but the {rows.shape[-2]} heads of qkv must hold at "
            "least one query, and so many keys and values, one or more; correct it"
        )
    operands = [rows, _by_row(positions, rows), angles.astype(at_least_float32(rows.dtype))]
    operands += [] if norm_weights is None else [_stacked(norm_weights, rows.shape[-1])]
    check_summed(_NAME, operands := [*map(not_reduced, operands)])
    params = RotaryParams(count, norm_weights is not None, checked_eps(_NAME, eps))
    queries, keys, values = bind_rotary(*operands, params=params)
    return queries, keys, values


def _by_row(positions: ArrayLike, rows: jax.Array) -> jax.Array:
    given, shape = as_int32(_NAME, "positions", positions), rows.shape[:-2]
    sides = zip(given.shape[::-1], shape[::-1], strict=False)
    if given.ndim > len(shape) or any(own not in (1, side) for own, side in sides):
        raise TypeError(
            f"{_NAME}'s positions has shape {given.shape}, which must broadcast to {shape}, that "
            "of qkv before its heads; add axes of length 1"
        )
    return jnp.broadcast_to(given, shape)


def _stacked(pair: object, size: int) -> jax.Array:
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        raise TypeError(f"{_NAME}'s norm_weights is no pair; pass the queries' and the keys'")
    scales = as_floats(_NAME, **{f"norm_weights[{at}]": x for at, x in enumerate(pair)})
    if any(x.shape != (size,) for x in scales):
        raise TypeError(
            f"{_NAME}'s norm_weights have shapes {scales[0].shape} and {scales[1].shape}, but each "
            f"must be a head's, ({size},); reshape them"
        )
    return jnp.stack([x.astype(at_least_float32(x.dtype)) for x in scales])
