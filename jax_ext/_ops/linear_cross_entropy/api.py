"""`linear_cross_entropy`."""

import functools
import math
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jax_ext._base.coercion import as_int32, boolean, integer, promoted
from jax_ext._base.mesh_types import check_summed, vary_alike
from jax_ext._base.numerics import default_precision
from jax_ext._dispatch.inlining import join_pairs
from jax_ext._dispatch.residuals import with_named_results
from jax_ext._dispatch.sharding.explicit import not_reduced
from jax_ext._ops.collectives.leaves import split_axes
from jax_ext._ops.linear_cross_entropy.loss import IGNORED, OUT_OF_RANGE, LossParams, Vocabulary
from jax_ext._ops.linear_cross_entropy.merging import is_backward, with_merged_passes
from jax_ext._ops.linear_cross_entropy.rules import bind_loss

_NAME = "linear_cross_entropy"
_MOST_WORDS = 2**31 - 2**16

join_pairs(is_backward, with_merged_passes)


@with_named_results
def linear_cross_entropy(
    x: ArrayLike,
    w: ArrayLike,
    labels: ArrayLike,
    *,
    transposed: bool = False,
    ignore_index: int | None = -100,
    label_smoothing: float = 0.0,
    z_loss: float = 0.0,
    soft_cap: float | None = None,
    axis_name: Hashable | None = None,
) -> jax.Array:
    """Each token's cross-entropy under the logits `x @ w`, in float32, without holding them all.

    It has first derivatives in reverse mode.

    Args:
      x: The tokens, of shape `(..., H)`.
      w: Weights of shape `(H, V)`.
      labels: Integers of shape `(...)`. One outside the vocabulary gives NaN, unless it is ignored.
      transposed: `w` is `(V, H)`, as an embedding is.
      ignore_index: A token with this label has a loss of 0, and no gradient.
      label_smoothing: The share of the target that is spread evenly over the vocabulary.
      z_loss: Adds so many times the square of the logits' `logsumexp`.
      soft_cap: The logits become `soft_cap * tanh(logits / soft_cap)`.
      axis_name: Inside `shard_map`, the axes that the vocabulary is split over. `w` then holds this
        device's run of the words, the labels count all, and all devices pass the same tokens.
    """
    tokens, weights = promoted(_NAME, x=x, w=w)
    ids = as_int32(_NAME, "labels", labels)
    params = LossParams(
        boolean(f"{_NAME}'s transposed", transposed),
        _number("label_smoothing", label_smoothing, 0, 1),
        _number("z_loss", z_loss, 0),
        0.0 if soft_cap is None else _number("soft_cap", soft_cap, 1e-3, 1e4),
        default_precision(),
    )
    _check(tokens, weights, ids, params)
    axes, others = ((), ()) if axis_name is None else split_axes(axis_name)
    if others:
        raise ValueError(
            f"{_NAME}'s axis_name is {axis_name!r}; pass axes of an enclosing shard_map, and none "
            "of a vmap"
        )
    parts = lax.axis_size(axes) if axes else 1
    if (words := parts * weights.shape[params.w.index("v")]) > _MOST_WORDS:
        raise ValueError(f"{_NAME}'s w has {words} words; pass at most {_MOST_WORDS}")

    known = jnp.where((ids >= 0) & (ids < words), ids, OUT_OF_RANGE)
    if ignore_index is not None:
        ignored = integer(f"{_NAME}'s ignore_index", ignore_index)
        known = jnp.where(ids == as_int32(_NAME, "ignore_index", ignored), IGNORED, known)
    operands = vary_alike([*map(not_reduced, (tokens, weights, known))], frozenset[Any](axes))
    (loss,) = bind_loss(*operands, params=params._replace(vocabulary=_along(axes, parts)))
    return lax.psum(loss, axes) if axes else loss


@functools.cache
def _along(axes: tuple[Hashable, ...], parts: int) -> Vocabulary | None:
    """Equal calls get equal parameters."""
    part, total = (
        functools.partial(lax.axis_index, axes),
        functools.partial(lax.psum, axis_name=axes),
    )
    return Vocabulary(parts, part, total) if parts > 1 else None


def _number(argument: str, value: Any, least: float, most: float = math.inf) -> float:
    if isinstance(value, bool) or not isinstance(value, int | float | np.integer | np.floating):
        raise TypeError(
            f"{_NAME}'s {argument} is {value!r}; pass a number that is known while tracing"
        )
    if not (least <= value <= most and math.isfinite(value)):
        bound = f"from {least:g} to {most:g}" if most < math.inf else f"of at least {least:g}"
        raise ValueError(f"{_NAME}'s {argument} is {value}; pass a number {bound}")
    return float(value)


def _check(x: jax.Array, w: jax.Array, labels: jax.Array, params: LossParams) -> None:
    if not jnp.issubdtype(x.dtype, np.floating) or x.dtype.itemsize < 2:
        raise TypeError(f"{_NAME}'s x and w are {x.dtype}; pass floats of at least 16 bits")
    if w.ndim != 2 or x.shape[-1:] != (w.shape[params.w.index("h")],) or not w.size:
        raise TypeError(
            f"{_NAME}'s x has shape {x.shape} and w has shape {w.shape}, but they must be (..., H) "
            f"and ({', '.join(params.w.upper())}), with H and V above 0; check transposed"
        )
    if labels.shape != x.shape[:-1]:
        raise TypeError(
            f"{_NAME}'s labels have shape {labels.shape}; pass one a token, in {x.shape[:-1]}"
        )
    check_summed(_NAME, [x, w, labels])
