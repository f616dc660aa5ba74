"""`ragged_all_to_all`'s record."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jax_ext
from jax_ext._testing.case import Case, by_sides
from jax_ext._testing.check import AXIS, Comparison, Needs, whole_operands

_LONGEST_SLICE, _WIDTH = 40, 264


def send(*operands: Any, axes: Any = AXIS, **groups: Any) -> jax.Array:
    return jax_ext.ragged_all_to_all(*operands, axis_name=axes, **groups)


def packed_slices(sizes: np.ndarray) -> np.ndarray:
    """Every rank's four vectors, for slices that lie end to end. `sizes` is [sender, receiver]."""
    return np.array([sizes.cumsum(1) - sizes, sizes, sizes.cumsum(0) - sizes, sizes.T], np.int32)


def _each_slice(*slices: np.ndarray) -> Iterator[Any]:
    ranks, count = slices[0].shape
    for rank, at in np.ndindex(ranks, count):
        here, size, there = (int(vector[rank, at]) for vector in slices[:3])
        if size:
            peer = at // (count // ranks)
            yield (rank, slice(here, here + size)), (peer, slice(there, there + size))


def expect_sent(operand: np.ndarray, output: np.ndarray, *slices: np.ndarray) -> np.ndarray:
    result = output.copy()
    for here, there in _each_slice(*slices):
        result[there] = operand[here]
    return result


def expect_fetched(source: np.ndarray, rows: int, *slices: np.ndarray) -> np.ndarray:
    result = np.zeros((len(source), rows, *source.shape[2:]), np.float32)
    for here, there in _each_slice(*slices):
        result[here] += source[there]
    return result.astype(source.dtype)


def send_and_fetch(operand: jax.Array, output: jax.Array, g: jax.Array, *slices: jax.Array) -> Any:
    sent, backward = jax.vjp(lambda rows: send(rows, output, *slices), operand)
    return sent, *backward(g)


def expect_sent_and_fetched(operand: Any, output: Any, g: Any, *slices: np.ndarray) -> Any:
    return expect_sent(operand, output, *slices), expect_fetched(g, operand.shape[1], *slices)


def cases(ranks: int) -> Iterator[Case]:
    def with_random_slices(operands: Sequence[np.ndarray], random: np.random.Generator) -> Any:
        return [*operands, *packed_slices(random.integers(0, _LONGEST_SLICE + 1, (ranks, ranks)))]

    def with_even_slices(operands: Sequence[jax.Array], _: jax.Array) -> Any:
        sizes = jnp.full(ranks, len(operands[0]) // ranks)
        return [*operands, sizes * jnp.arange(ranks), sizes, sizes * lax.axis_index(AXIS), sizes]

    size = ranks * _LONGEST_SLICE, _WIDTH
    draw = whole_operands(ranks, size, size, size, limit=100)
    both_ways = Comparison(
        send_and_fetch,
        lambda random: with_random_slices(draw(random), random),
        expect_sent_and_fetched,
    )
    yield Case(
        "ragged_all_to_all",
        Needs.FUSION,
        ours=send,
        plain=functools.partial(lax.ragged_all_to_all, axis_name=AXIS),
        baseline="lax.ragged_all_to_all",
        expect=expect_sent,
        shapes=lambda rows, width: [(rows, width)] * 2,
        checked={"forward": size},
        timed=by_sides((256, 2048), (16384, 2048)),
        limit=100,
        variants={"with its gradient": both_ways},
        complete_checked=with_random_slices,
        complete_timed=with_even_slices,
    )
