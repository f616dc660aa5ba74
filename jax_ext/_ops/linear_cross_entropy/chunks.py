"""The loss and its gradients, for so many tokens at a time that their logits fit.

`steps` is the module that multiplies: `launch` or `reference`.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_ext._base.numerics import ceil_div
from jax_ext._dispatch.primitives import Results
from jax_ext._ops.linear_cross_entropy import loss
from jax_ext._ops.linear_cross_entropy.loss import LossParams, Statistics

_ROOM_BYTES = 1010 << 20
_TILE = 256
_LEAST_TOKENS = 1536  # A shorter contraction could not hide the sum of the weights' gradient.
_MOST_ROUNDINGS = 8  # Of that sum in 16 bits. With more chunks, it keeps a byte more.


def in_chunks(steps: Any, x: jax.Array, w: jax.Array, *by_token: jax.Array, params: Any) -> Results:
    rows, by_token = x.reshape(-1, x.shape[-1]), tuple(y.ravel() for y in by_token)
    tokens, words = len(rows), w.shape[params.w.index("v")]
    each = steps.bytes_a_token(words, params.has_gradients) + 2 * rows[0].nbytes
    size = _chunk(tokens, _ROOM_BYTES // each)
    if is_long := "w" in params.results and tokens > _MOST_ROUNDINGS * size:
        size = _chunk(tokens, (_ROOM_BYTES - w.size) // each)

    def add_chunk(start: Any, count: int, found: dict[str, Any]) -> dict[str, Any]:
        chunk = (lax.dynamic_slice_in_dim(y, start, count) for y in (rows, *by_token))
        new = _of_chunk(steps, w, found.get("w", []), is_long, params, *chunk)
        return {
            name: y if name == "w" else lax.dynamic_update_slice_in_dim(found[name], y, start, 0)
            for name, y in new.items()
        }

    later = (tokens - 1) // size
    first = tokens - later * size
    blank = {"loss": jnp.zeros_like(rows, loss_dtype(x), tokens), "x": jnp.zeros_like(rows)}
    found = add_chunk(0, first, blank)
    if later:
        found = lax.fori_loop(
            np.int32(0), np.int32(later), lambda at, y: add_chunk(first + at * size, size, y), found
        )

    def finished(name: str) -> jax.Array:
        if name != "w":
            return found[name].reshape(x.shape if name == "x" else x.shape[:-1])
        gradient = found[name][0][:, : w.shape[1]].astype(w.dtype)
        return gradient.T if params.flips else gradient

    return [*map(finished, params.results)]


def loss_dtype(x: Any) -> Any:
    return np.dtype(np.float64 if x.dtype.itemsize > 4 else np.float32)


def _chunk(tokens: int, room: int) -> int:
    """The fewest chunks of whole tiles, as each passes over the weights. The first has the rest."""
    most = max(_LEAST_TOKENS, room // _TILE * _TILE)
    return _TILE * ceil_div(tokens, ceil_div(tokens, most) * _TILE)


def _of_chunk(
    steps: Any,
    w: jax.Array,
    sums: Results,
    is_long: bool,
    params: LossParams,
    x: jax.Array,
    labels: jax.Array,
    cotangent: Any = None,
) -> dict[str, Any]:
    own_words, split = w.shape[params.w.index("v")], params.vocabulary
    part, words = (split.part(), split.parts * own_words) if split else (0, own_words)
    columns = labels - part * own_words
    columns = jnp.where((columns >= 0) & (columns < own_words), columns, -1)
    x = jnp.where(labels[:, None] == loss.IGNORED, 0, x)  # Padding may hold anything.
    logits, rows = steps.logits(x, w, columns, params)
    if split:
        is_own = jnp.arange(split.parts, dtype=np.int32)[:, None] == part
        rows = Statistics(*split.total(jnp.where(is_own[None], jnp.stack(rows)[:, None], 0)))
        rows = rows.joined()

    found: dict[str, Any] = {"loss": jnp.where(part, 0, loss.losses(rows, labels, words, params))}
    if params.has_gradients:
        slopes, unit = loss.slopes(rows, labels, cotangent, words, params)
        of_logits = steps.gradient(logits, columns, slopes, unit, x.dtype, params)
        if "x" in params.results:
            found["x"] = steps.of_tokens(of_logits, w, unit, params)
        if "w" in params.results:
            found["w"] = steps.add_to_weights(of_logits, x, w, unit, sums, is_long, params)
    return {name: found[name] for name in params.results}
