"""Block-scaled e4m3 and its product, in plain JAX."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_ext._base.numerics import DType, ceil_div
from jax_ext._ops.ragged_dot.reference import RaggedDotParams, ragged_with_lax

BLOCK = 128

type Block = Sequence[int]

E4M3 = np.dtype(jnp.float8_e4m3fn)
OF_ROWS, OF_WEIGHTS = (1, BLOCK), (BLOCK, BLOCK)


class Fp8Params(NamedTuple):
    dtype: DType
    precision: str | None  # For the `lax` route.


def scales_shape(shape: tuple[int, ...], block: Block) -> tuple[int, ...]:
    return (*shape[:-2], *map(ceil_div, shape[-2:], block[-len(shape) :]))


def in_blocks(x: jax.Array, block: Block) -> jax.Array:
    """Of shape (..., blocks down, rows, blocks across, columns), padded with zeros."""
    x = jnp.atleast_2d(x)
    *leading, down, across = scales_shape(x.shape, block)
    extra = [(0, -side % step) for side, step in zip(x.shape[-2:], block, strict=True)]
    padded = jnp.pad(x, [(0, 0)] * len(leading) + extra)
    return padded.reshape(*leading, down, block[0], across, block[1])


def from_blocks(blocks: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    *leading, down, rows, across, columns = blocks.shape
    padded = blocks.reshape(*leading, down * rows, across * columns)
    return padded[..., : (1, *shape)[-2], : shape[-1]].reshape(shape)


def dequantized(values: jax.Array, scales: jax.Array, block: Block) -> jax.Array:
    blocks = in_blocks(values.astype(np.float32), block)
    return from_blocks(blocks * scales[..., :, None, :, None], values.shape)


def results(*operands: Any, params: Fp8Params) -> list[jax.ShapeDtypeStruct]:
    x, w = operands[0], operands[2]
    return [jax.ShapeDtypeStruct((x.shape[0], w.shape[-2]), params.dtype)]


def with_lax(*operands: jax.Array, params: Fp8Params) -> list[jax.Array]:
    x, x_scales, w, w_scales, *groups = operands
    x, w = dequantized(x, x_scales, OF_ROWS), dequantized(w, w_scales, OF_WEIGHTS)
    if not groups:
        return [jnp.matmul(x, w.T, precision=params.precision).astype(params.dtype)]
    grouped = RaggedDotParams(len(w), x.dtype, params.precision, transpose_weights=True)
    return [ragged_with_lax(x, w, *groups, params=grouped)[0].astype(params.dtype)]
