"""Both passes of `rms_norm` in plain JAX."""

import functools
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import PartitionSpec

from jax_ext._base.numerics import DType, at_least_float32
from jax_ext._dispatch.primitives import Results
from jax_ext._ops.fp8.formats import OF_ROWS
from jax_ext._ops.fp8.reference import quantized


class NormParams(NamedTuple):
    """The operands are the rows and the weight, and then perhaps a residual.

    The backward pass takes the rows that were normalised, the weight and the results' cotangents.
    """

    eps: float
    is_backward: bool = False
    specs: tuple[PartitionSpec | None, ...] = ()  # Of the gradients, on an Explicit mesh.
    # Only lowering sets these.
    fp8: bool | Literal["power_of_two"] = False
    has_floats: bool = True

    def forward_results(self, normed: Any, sums: Any, values_and_scales: Any) -> list[Any]:
        return [*[normed] * self.has_floats, *sums, *(values_and_scales if self.fp8 else ())]


def normalised(rows: jax.Array, weight: jax.Array, eps: float, dtype: DType) -> jax.Array:
    wide = rows.astype(at_least_float32(rows.dtype))
    scale = lax.rsqrt(jnp.square(wide).mean(-1, keepdims=True) + eps)
    return (wide * scale * jnp.broadcast_to(weight, wide.shape).astype(wide.dtype)).astype(dtype)


def with_lax(x: jax.Array, weight: jax.Array, *rest: jax.Array, params: NormParams) -> Results:
    if not params.is_backward:
        sums = [x.astype(residual.dtype) + residual for residual in rest]
        normed = normalised([*sums, x][0], weight, params.eps, x.dtype)
        pair = params.fp8 and quantized(normed, OF_ROWS, params.fp8 == "power_of_two")
        return params.forward_results(normed, sums, pair)
    wide = [y.astype(at_least_float32(y.dtype)) for y in (x, weight, *rest[1:])]
    norm = functools.partial(normalised, eps=params.eps, dtype=rest[0].dtype)
    dx, dweight = jax.vjp(norm, *wide[:2])[1](rest[0])
    return [sum(wide[2:], dx).astype(x.dtype), dweight.astype(weight.dtype)]
