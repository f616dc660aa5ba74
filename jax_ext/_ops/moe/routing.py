"""`moe.route`."""

import functools
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jax_ext._base.coercion import as_arrays, boolean, integer
from jax_ext._base.mesh_types import check_summed, check_unsplit
from jax_ext._base.numerics import at_least_float32
from jax_ext._dispatch.residuals import named
from jax_ext._ops.moe.top_k import at_places, top_k

_NAME = "moe.route"


class Routing(NamedTuple):
    """A router's choices. Under `jit`, a field that is not used costs nothing.

    Attributes:
      expert_ids: Each token's experts, the best first: int32 of shape `(..., k)`.
      weights: Their shares of the token's result, in float32 and of the same shape.
      probabilities: All the scores, scaled so that a token's add up to 1: of shape `(..., E)`.
      counts: How often each expert was chosen: int32 of shape `(E,)`.
    """

    expert_ids: jax.Array
    weights: jax.Array
    probabilities: jax.Array
    counts: jax.Array


def route(
    logits: ArrayLike,
    k: int,
    *,
    score: Literal["softmax", "sigmoid"] = "softmax",
    renormalize: bool = True,
    bias: ArrayLike | None = None,
    groups: int = 1,
    top_groups: int | None = None,
) -> Routing:
    """Chooses each token's `k` best experts. Of equals the first wins, as in `jax.lax.top_k`.

    Args:
      logits: Floats of shape `(..., E)`.
      k: How many experts a token gets.
      score: What turns logits into scores, in float32.
      renormalize: A token's weights are its chosen scores, divided by their sum. With softmax that
        is a softmax after the choice, and False is one before it.
      bias: Of shape `(E,)`. It is added to the scores for the choice alone, and has no gradient.
      groups: Cuts the experts into so many groups of neighbours.
      top_groups: A token chooses within so many groups: those whose best two scores, with their
        bias, have the largest sum.
    """
    (keys,) = map(jnp.asarray, as_arrays(_NAME, logits=logits))
    if not keys.ndim or not jnp.issubdtype(keys.dtype, np.floating):
        raise TypeError(f"{_NAME}'s logits is {jax.typeof(keys)}; pass floats of shape (..., E)")
    check_summed(_NAME, [keys])
    check_unsplit(f"{_NAME}'s logits", keys, keys.ndim - 1)
    if score not in ("softmax", "sigmoid"):
        raise ValueError(f"{_NAME}'s score is {score!r}; use 'softmax' or 'sigmoid'")
    experts = keys.shape[-1]
    k, groups = integer(f"{_NAME}'s k", k), integer(f"{_NAME}'s groups", groups)
    if groups < 1 or experts % groups:
        raise ValueError(f"{_NAME}'s groups is {groups}; use a divisor of the {experts} experts")
    kept = 1 if top_groups is None else integer(f"{_NAME}'s top_groups", top_groups)
    if not 1 <= kept <= groups or (top_groups is None and groups > 1):
        raise ValueError(
            f"{_NAME}'s top_groups is {top_groups}; use 1 to groups, which is {groups}"
        )
    offered = experts // groups * kept
    if not 1 <= k <= offered:
        raise ValueError(
            f"{_NAME}'s k is {k}, but a token has {offered} experts; use 1 to {offered}"
        )
    if bias is not None:
        (bias,) = map(jnp.asarray, as_arrays(_NAME, bias=bias))
        if np.shape(bias) != (experts,):
            raise TypeError(f"{_NAME}'s bias has shape {np.shape(bias)}; pass one of ({experts},)")
    renormalize = boolean(f"{_NAME}'s renormalize", renormalize)
    return named(f"jax_ext.{_NAME}", _route(keys, bias, k, score, renormalize, groups, kept))


@functools.partial(jax.jit, static_argnums=(2, 3, 4, 5, 6), inline=True)
def _route(
    logits: jax.Array,
    bias: jax.Array | None,
    k: int,
    score: str,
    renormalize: bool,
    groups: int,
    kept: int,
) -> Routing:
    wide = logits.astype(at_least_float32(logits.dtype))
    scores = jax.nn.softmax(wide) if score == "softmax" else jax.nn.sigmoid(wide)

    def normalized(logits: jax.Array) -> jax.Array:
        """In logarithms, as scores may all underflow."""
        return jax.nn.softmax(logits if score == "softmax" else jax.nn.log_sigmoid(logits))

    # Logits have the scores' order, and do not round to ties as those do.
    keys = logits
    if bias is not None or kept < groups:
        keys = (
            scores
            if bias is None
            else scores + jnp.broadcast_to(bias.astype(wide.dtype), wide.shape)
        )
        keys = _within_groups(lax.stop_gradient(keys), groups, kept)
    ids, weights = top_k(keys, k)
    if not renormalize:
        weights = at_places(scores, ids)
    elif keys is not logits or score != "softmax":
        weights = normalized(at_places(logits, ids).astype(wide.dtype))
    counts = _marks(ids, logits.shape[-1]).sum(range(ids.ndim), np.int32)
    return Routing(ids, weights, normalized(wide), counts)


def _within_groups(keys: jax.Array, groups: int, kept: int) -> jax.Array:
    if kept == groups:
        return keys
    grouped = keys.reshape(*keys.shape[:-1], groups, keys.shape[-1] // groups)
    best_two = at_places(grouped, top_k(grouped, min(2, grouped.shape[-1]))[0])
    is_kept = _marks(top_k(best_two.sum(-1), kept)[0], groups).any(-2)
    # A kept key of minus infinity must still beat those that are left out.
    least = jnp.finfo(keys.dtype).min
    return jnp.where(is_kept[..., None], jnp.maximum(grouped, least), -np.inf).reshape(keys.shape)


def _marks(places: jax.Array, count: int) -> jax.Array:
    return places[..., None] == lax.broadcasted_iota(
        np.int32, (*[1] * places.ndim, count), places.ndim
    )
