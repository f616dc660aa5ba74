"""Both passes of `rotary_qkv` in plain JAX."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import PartitionSpec

from jax_ext._dispatch.primitives import Results
from jax_ext._ops.rms_norm.reference import normalised


class RotaryParams(NamedTuple):
    """The operands are arrays of heads, the positions, the frequencies and perhaps the weights.

    The backward pass's heads are the three cotangents, and with norms `qkv` after them.
    """

    kv_heads: int
    has_norms: bool
    eps: float
    is_backward: bool = False
    specs: tuple[PartitionSpec | None, ...] = ()  # Of the gradients, on an Explicit mesh.

    def apart[T](self, operands: Sequence[T]) -> tuple[Sequence[T], T, T, Sequence[T]]:
        count = len(operands) - 2 - self.has_norms
        return operands[:count], operands[count], operands[count + 1], operands[count + 2 :]

    def counts(self, heads: int) -> tuple[int, int, int]:
        return heads - 2 * self.kv_heads, self.kv_heads, self.kv_heads


def with_lax(*operands: jax.Array, params: RotaryParams) -> Results:
    heads, positions, frequencies, weights = params.apart(operands)
    wide, dtype = frequencies.dtype, heads[0].dtype
    at = positions.astype(wide)[..., None, None]
    angles = at * jnp.broadcast_to(frequencies, (*at.shape[:-1], len(frequencies)))

    def turned(x: jax.Array, sign: int) -> jax.Array:
        (a, b), cos, sin = jnp.split(x, 2, -1), jnp.cos(angles), sign * jnp.sin(angles)
        return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1)

    def split(qkv: jax.Array, *weights: jax.Array) -> Results:
        *pair, values = jax.lax.split(qkv.astype(wide), params.counts(qkv.shape[-2]), qkv.ndim - 2)
        if weights:
            pair = [normalised(x, weights[0][at], params.eps, wide) for at, x in enumerate(pair)]
        return [*pair, values]

    parts = [x.astype(wide) for x in heads[:3]] if params.is_backward else split(*heads, *weights)
    parts = [*(turned(x, -1 if params.is_backward else 1) for x in parts[:2]), parts[2]]
    if not params.is_backward:
        return [x.astype(dtype) for x in parts]
    if weights:
        return [*jax.vjp(split, heads[3], *weights)[1](parts)]
    return [jnp.concatenate(parts, -2).astype(dtype)]
