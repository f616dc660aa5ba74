"""A chunk's steps in plain JAX."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_ext._base.numerics import DType, at_least_float32
from jax_ext._dispatch.primitives import Results
from jax_ext._ops.linear_cross_entropy.loss import LossParams, Slopes, Statistics, cap_slope


def bytes_a_token(words: int, _: bool) -> int:
    return 8 * words


def _product(letters: str, a: jax.Array, b: jax.Array, params: LossParams) -> jax.Array:
    wide = at_least_float32(a.dtype)
    return jnp.einsum(letters, a, b, preferred_element_type=wide, precision=params.precision)


def _is_label(values: jax.Array, columns: jax.Array) -> jax.Array:
    return jnp.arange(values.shape[1], dtype=np.int32)[None] == columns[:, None]


def logits(
    x: jax.Array, w: jax.Array, columns: jax.Array, params: LossParams
) -> tuple[Any, Statistics]:
    values = _product(f"th,{params.w}->tv", x, w, params)
    values = params.cap * jnp.tanh(values / params.cap) if params.cap else values
    largest = values.max(1)
    terms = jnp.exp(values - largest[:, None]), jnp.where(_is_label(values, columns), values, 0)
    return values, Statistics(largest, *(y.sum(1) for y in (*terms, values)))


def gradient(
    values: jax.Array, columns: jax.Array, slopes: Slopes, _: Any, dtype: DType, params: LossParams
) -> jax.Array:
    largest, factor, shift, at_label = (y[:, None] for y in slopes)
    others = (factor * jnp.exp(values - largest) - shift) * cap_slope(values, params)
    return jnp.where(_is_label(values, columns), at_label, others).astype(dtype)


def of_tokens(of_logits: jax.Array, w: jax.Array, unit: jax.Array, params: LossParams) -> jax.Array:
    return (unit * _product(f"tv,{params.w}->th", of_logits, w, params)).astype(w.dtype)


def add_to_weights(
    of_logits: jax.Array,
    x: jax.Array,
    _: jax.Array,
    unit: jax.Array,
    sums: Results,
    __: bool,
    params: LossParams,
) -> Results:
    return [sum(sums, unit * _product(f"tv,th->{params.w}", of_logits, x, params))]
