"""The loss and its derivative, from what is known of each token's row of logits."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

# Labels are words from 0 on, or one of these.
IGNORED, OUT_OF_RANGE = -1, -2
_FP16_EXPONENT = 15


class Vocabulary(NamedTuple):
    """How devices split it."""

    parts: int
    part: Callable[[], jax.Array]
    total: Callable[[jax.Array], jax.Array]


class LossParams(NamedTuple):
    transposed: bool
    smoothing: float
    z_loss: float
    cap: float  # Or 0.
    precision: str | None  # For the `lax` route.
    results: tuple[str, ...] = ("loss",)  # With a cotangent, also the gradients of "x" and "w".
    flips: bool = False  # The gradient of w has the other layout.
    vocabulary: Vocabulary | None = None  # The loss is then on its first part, and 0 on the others.
    specs: tuple[PartitionSpec | None, ...] = ()  # Of the results, on an Explicit mesh.

    @property
    def has_gradients(self) -> bool:
        return self.results != ("loss",)

    @property
    def w(self) -> str:
        """Tokens are t, the hidden size is h and the vocabulary is v."""
        return "vh" if self.transposed else "hv"


class Statistics(NamedTuple):
    """Of each row, over a range of the vocabulary."""

    largest: jax.Array
    exponentials: jax.Array  # Their sum, relative to the largest.
    at_label: jax.Array  # 0 if the label lies outside the range.
    total: jax.Array  # Only with smoothing.

    def joined(self) -> "Statistics":
        """From a stack of ranges."""
        largest = self.largest.max(0)
        exponentials = self.exponentials * jnp.exp(self.largest - largest[None])
        return Statistics(largest, *(x.sum(0) for x in (exponentials, *self[2:])))


class Slopes(NamedTuple):
    """A logit l has the gradient `factor * exp(l - largest) - shift`, but for its cap's slope."""

    largest: jax.Array
    factor: jax.Array
    shift: jax.Array
    at_label: jax.Array  # The whole gradient there, where that difference would cancel.


def losses(rows: Statistics, labels: jax.Array, words: int, params: LossParams) -> jax.Array:
    logarithm = jnp.log(rows.exponentials)
    loss = logarithm - (rows.at_label - rows.largest)
    if params.smoothing:
        loss += params.smoothing * (rows.at_label - rows.total / words)
    if params.z_loss:
        loss += params.z_loss * jnp.square(rows.largest + logarithm)
    return jnp.where(labels == IGNORED, 0, jnp.where(labels == OUT_OF_RANGE, np.nan, loss))


def slopes(
    rows: Statistics, labels: jax.Array, cotangent: jax.Array, words: int, params: LossParams
) -> tuple[Slopes, jax.Array]:
    """Also the unit that they count in: a power of two that keeps small terms in fp16's range."""
    is_masked = (labels == IGNORED) | (cotangent == 0)
    g = jnp.where(is_masked, 0, jnp.where(labels == OUT_OF_RANGE, np.nan, cotangent))
    logarithm, smoothing = jnp.log(rows.exponentials), params.smoothing
    of_z = 2 * params.z_loss * (rows.largest + logarithm)
    bounds = abs(g) * (1 + abs(of_z))
    _, exponent = jnp.frexp(jnp.where(jnp.isfinite(bounds), bounds, 0).max())
    unit = jnp.ldexp(jnp.ones_like(g, shape=()), exponent.clip(-100, 100) - _FP16_EXPONENT)
    g /= unit

    missing = jnp.expm1(jnp.where(labels < 0, 0, rows.at_label - rows.largest - logarithm))
    at_label = missing + (1 + missing) * of_z + smoothing * (1 - 1 / words)
    at_label *= cap_slope(rows.at_label, params)
    factor = g * (1 + of_z) / rows.exponentials
    return Slopes(rows.largest, factor, g * (smoothing / words), g * at_label), unit


def cap_slope(capped: jax.Array, params: LossParams) -> jax.Array | float:
    return 1 - jnp.square(capped / params.cap) if params.cap else 1
