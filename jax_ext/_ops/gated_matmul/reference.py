"""The gated product in plain JAX."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from jax_ext._base.numerics import at_least_float32
from jax_ext._dispatch.primitives import Results
from jax_ext._ops.ragged_dot.launch import GroupedParams
from jax_ext._ops.ragged_dot.reference import RaggedDotParams, ragged_with_lax

ACTIVATIONS: dict[str | None, Callable[[jax.Array], jax.Array]] = {
    "silu": jax.nn.silu,
    "gelu": jax.nn.gelu,
    "relu": jax.nn.relu,
}


def combine(gate: jax.Array, up: jax.Array, params: GroupedParams) -> jax.Array:
    wide = at_least_float32(params.dtype)
    return (ACTIVATIONS[params.activation](gate.astype(wide)) * up.astype(wide)).astype(
        params.dtype
    )


def from_factors(gate: jax.Array, up: jax.Array, params: GroupedParams) -> Results:
    return [combine(gate, up, params), *([gate, up] if params.keep_factors else [])]


def results(x: Any, w: Any, *_: Any, params: GroupedParams) -> list[jax.ShapeDtypeStruct]:
    result = jax.ShapeDtypeStruct((*x.shape[:-1], w.shape[-1]), params.dtype)
    return [result] * (3 if params.keep_factors else 1)


def with_lax(
    x: jax.Array, w_gate: jax.Array, w_up: jax.Array, *groups: jax.Array, params: GroupedParams
) -> Results:
    if groups:
        grouped = RaggedDotParams(len(w_gate), params.dtype, params.precision)
        gate, up = (ragged_with_lax(x, w, *groups, params=grouped)[0] for w in (w_gate, w_up))
    else:
        gate, up = (jnp.matmul(x, w, precision=params.precision) for w in (w_gate, w_up))
    return from_factors(gate, up, params)
