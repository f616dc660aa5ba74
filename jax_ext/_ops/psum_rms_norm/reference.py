"""The sum, the residual and the norm, one after the other."""

import jax
import jax.numpy as jnp
from jax import lax

from jax_ext._base.numerics import DType, at_least_float32
from jax_ext._dispatch.primitives import Results
from jax_ext._ops.collectives.peers import Peers
from jax_ext._ops.collectives.reference import Pattern


def rms_norm(rows: jax.Array, weight: jax.Array, eps: float, dtype: DType) -> jax.Array:
    wide = rows.astype(at_least_float32(rows.dtype))
    scale = lax.rsqrt(jnp.square(wide).mean(-1, keepdims=True) + eps)
    return (wide * scale * jnp.broadcast_to(weight, wide.shape).astype(wide.dtype)).astype(dtype)


def separately(
    x: jax.Array, residual: jax.Array, weight: jax.Array, *, peers: Peers, eps: float
) -> Results:
    new_residual = peers.run(Pattern.ALL_REDUCE, x).astype(residual.dtype) + residual
    return [rms_norm(new_residual, weight, eps, x.dtype), new_residual]
