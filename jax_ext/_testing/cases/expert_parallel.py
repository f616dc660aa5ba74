"""The records of `moe.dispatch` and `moe.combine`."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_ext import moe
from jax_ext._ops.expert_parallel.routes import rows_by_source
from jax_ext._ops.moe.sorting import by_choice
from jax_ext._testing.case import Case
from jax_ext._testing.check import AXIS, Comparison, Needs, whole_operands

_HELD = 4
# Tokens, hidden size and choices.
_FEW, _MANY = (40, 264, 3), (300, 264, 3)
_TIMED = (128, 7168, 8), (4096, 2048, 8)


def taken(ids: np.ndarray, held: int, capacity: int | None) -> np.ndarray:
    """For each rank, which of all ranks' choices it takes."""
    is_own = ids // held == np.arange(len(ids)).reshape(-1, 1, 1, 1)
    ends = is_own.sum(-1).reshape(len(ids), -1).cumsum(1).reshape(*is_own.shape[:-1], 1)
    return is_own & (ends <= (capacity or np.inf))


def by_source(sent: moe.Dispatched, count: int) -> list[jax.Array]:
    """The rows, ids and weights in the order of all ranks' tokens, whatever their own is."""
    rows = rows_by_source(sent.sources, count)
    ids = by_choice(sent.expert_ids + 1, rows) - 1
    return [by_choice(sent.x, rows), ids, by_choice(sent.weights, rows)]


class PlainRoutes(NamedTuple):
    order: jax.Array  # For each sent row, its pair of a rank and a token.
    places: jax.Array  # The inverse, or -1.
    there: tuple[jax.Array, ...]  # The offsets and sizes.
    back: tuple[jax.Array, ...]


def plain_dispatch(x: Any, weights: Any, ids: Any, held: int = _HELD) -> tuple[Any, PlainRoutes]:
    """It too sends a token once a rank, and has room for all."""
    (tokens, k), ranks, rank = ids.shape, lax.axis_size(AXIS), lax.axis_index(AXIS)
    is_sent = (ids // held == jnp.arange(ranks)[:, None, None]).any(-1)
    order = jnp.nonzero(is_sent.ravel(), size=tokens * min(k, ranks), fill_value=0)[0]
    places = jnp.where(is_sent, is_sent.ravel().cumsum().reshape(is_sent.shape) - 1, -1)
    sizes = lax.all_gather(is_sent.sum(1), AXIS)
    starts, arrivals = sizes.cumsum(1) - sizes, sizes.cumsum(0) - sizes
    there = starts[rank], sizes[rank], arrivals[rank], sizes[:, rank]
    back = arrivals[:, rank], sizes[:, rank], starts[:, rank], sizes[rank]

    def send(y: jax.Array) -> jax.Array:
        room = jnp.zeros_like(y, shape=(ranks * tokens, y.shape[1]))
        return lax.ragged_all_to_all(y[order % tokens], room, *there, axis_name=AXIS)

    choices = send(jnp.concatenate([ids + 1, jnp.float32(weights).view(np.int32)], 1))
    # XLA would run both transfers at once, and with few tokens it then hangs.
    choices, x = lax.optimization_barrier((choices, x))
    own = choices[:, :k] - 1 - rank * held
    is_own = (own >= 0) & (own < held)
    arrived = send(x), jnp.where(is_own, own, -1), (is_own * choices[:, k:]).view(np.float32)
    return arrived, PlainRoutes(order, places, there, back)


def plain_combine(y: jax.Array, routes: PlainRoutes) -> jax.Array:
    room = jnp.zeros_like(y, shape=(len(routes.order), y.shape[1]))
    rows = lax.ragged_all_to_all(y, room, *routes.back, axis_name=AXIS)
    return by_choice(rows, routes.places).astype(np.float32).sum(0).astype(y.dtype)


def _send(x: Any, weights: Any, ids: Any, **options: Any) -> moe.Dispatched:
    return moe.dispatch(x, ids, weights, _HELD * lax.axis_size(AXIS), AXIS, **options)


def _there_and_back(*operands: Any, **options: Any) -> jax.Array:
    """Each rank scales a token by its own weights."""
    sent = _send(*operands, **options)
    x = sent.x.master if options.get("fp8") else sent.x
    return moe.combine(x * sent.weights.sum(1, keepdims=True).astype(x.dtype), sent)


def _plain_there_and_back(*operands: Any) -> jax.Array:
    (x, _, weights), routes = plain_dispatch(*operands)
    return plain_combine(x * weights.sum(1, keepdims=True).astype(x.dtype), routes)


def _expect(x: Any, weights: Any, ids: Any, capacity: int | None = None) -> np.ndarray:
    return x * (weights * taken(ids, _HELD, capacity).any(0)).sum(-1, keepdims=True)


def cases(ranks: int) -> Iterator[Case]:
    def shapes(tokens: int, hidden: int, k: int) -> list[tuple[int, ...]]:
        return [(tokens, hidden), (tokens, k)]

    def with_ids(operands: Sequence[np.ndarray], random: np.random.Generator) -> Any:
        """Some are padding."""
        return [*operands, random.integers(-1, ranks * _HELD, operands[1].shape, np.int32)]

    def variant(capacity: int | None = None, **options: Any) -> Comparison:
        draw = whole_operands(ranks, *shapes(*_MANY))
        return Comparison(
            functools.partial(_there_and_back, capacity=capacity, **options),
            lambda random: with_ids(draw(random), random),
            functools.partial(_expect, capacity=capacity),
        )

    yield Case(
        "moe.dispatch",
        Needs.FUSION,
        ours=_there_and_back,
        plain=_plain_there_and_back,
        baseline="lax.ragged_all_to_all both ways, between gathers",
        expect=_expect,
        shapes=shapes,
        checked={"and combine, few tokens": _FEW, "and combine, many tokens": _MANY},
        timed={"and combine, {}x{}, top {}".format(*size): size for size in _TIMED},
        variants={"at a capacity": variant(500), "in fp8": variant(fp8="power_of_two")},
        complete_checked=with_ids,
        complete_timed=lambda arrays, key: [
            *arrays,
            jax.random.randint(key, arrays[1].shape, 0, ranks * _HELD),
        ],
    )
