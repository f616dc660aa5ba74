"""`vmap` of an operation with a sharding rule: one launch where that allows, or else a loop.

Either is made only after sharding, so that each device takes its own elements, and what all of
them use moves once.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jax_ext._base.numerics import ceil_div
from jax_ext._dispatch.primitives import Results
from jax_ext._dispatch.sharding.notation import Subscripts


class Batch(NamedTuple):
    """A leading dimension. An operation's batches are listed outermost first."""

    size: int
    operands: frozenset[int]  # The positions of those that have it.
    is_summed: bool = False  # Over the elements' results, as for a shared operand's gradient.


type Batches = tuple[Batch, ...]


def _letter(at: int) -> str:
    return chr(ord("0") + at)


def elements(operands: Sequence[Any], batches: Batches) -> list[jax.ShapeDtypeStruct]:
    counts = [sum(at in batch.operands for batch in batches) for at in range(len(operands))]
    return [
        jax.ShapeDtypeStruct(x.shape[n:], x.dtype) for x, n in zip(operands, counts, strict=True)
    ]


def result_sides(batches: Batches) -> list[int]:
    return [batch.size for batch in batches if not batch.is_summed]


def with_letters(subscripts: Subscripts, batches: Batches) -> Subscripts:
    def leading(has: Callable[[Batch], bool]) -> str:
        return "".join(_letter(at) for at, batch in enumerate(batches) if has(batch))

    operands = [
        leading(lambda batch: at in batch.operands) + letters  # noqa: B023
        for at, letters in enumerate(subscripts.operands)
    ]
    results = [leading(lambda batch: not batch.is_summed) + x for x in subscripts.results]
    return subscripts._replace(operands=tuple(operands), results=tuple(results))


def on_shard(batches: Batches, parts: Mapping[str, int]) -> Batches:
    return tuple(
        batch._replace(size=ceil_div(batch.size, parts.get(_letter(at), 1)))
        for at, batch in enumerate(batches)
    )


def of_operands(batches: Batches, positions: Sequence[int]) -> Batches:
    """For a product of the operands that were at these positions."""
    return tuple(
        batch._replace(
            operands=frozenset(at for at, old in enumerate(positions) if old in batch.operands)
        )
        for batch in batches
    )


def transposed(batches: Batches, linear: int, cotangent_first: bool) -> Batches:
    """For the product of a cotangent and the other of the first two operands."""

    def one(batch: Batch) -> Batch:
        has = [not batch.is_summed, 1 - linear in batch.operands][:: 1 if cotangent_first else -1]
        operands = batch.operands - {0, 1} | {at for at in (0, 1) if has[at]}
        return Batch(batch.size, operands, linear not in batch.operands)

    return tuple(map(one, batches))


class Fold(NamedTuple):
    """The innermost batches, as more of what one launch already takes."""

    batches: Batches = ()
    takers: frozenset[int] = frozenset()  # The operands that get them all.
    merges: bool = False  # With the first dimension, if not as dimensions of their own.

    @property
    def sides(self) -> list[int]:
        return result_sides(self.batches)

    def shape(self, at: int, element: Sequence[int]) -> Sequence[int]:
        if at not in self.takers or not self.merges:
            return (*self.sides * (at in self.takers), *element)
        return (math.prod(self.sides) * element[0], *element[1:])

    def types(self, element: Sequence[Any]) -> list[jax.ShapeDtypeStruct]:
        return [x.update(shape=self.shape(at, x.shape)) for at, x in enumerate(element)]

    def run(self, function: Callable[..., Results], *operands: jax.Array) -> Results:
        def folded(at: int, x: jax.Array) -> jax.Array:
            lacking = [dim for dim, batch in enumerate(self.batches) if at not in batch.operands]
            element = (x := jnp.expand_dims(x, lacking)).shape[len(self.batches) :]
            return jnp.broadcast_to(x, (*self.sides, *element)).reshape(self.shape(at, element))

        results = function(
            *(folded(*x) if x[0] in self.takers else x[1] for x in enumerate(operands))
        )
        if not self.merges:
            return results
        count = math.prod(self.sides)
        return [x.reshape(*self.sides, len(x) // count, *x.shape[1:]) for x in results]


def longest_fold(subscripts: Subscripts, batches: Batches) -> Fold:
    """`subscripts` are one element's."""
    ways = []
    if subscripts.leading and not set(subscripts.leading[1]) & set(subscripts.whole):
        ways.append((subscripts.leading[0], False))
    first = subscripts.results[0][:1]
    holders = {at: x for at, x in enumerate(subscripts.operands) if first in x}
    is_first = all(x[:1] == first for x in [*holders.values(), *subscripts.results])
    if first and is_first and first not in subscripts.whole:
        ways.append((frozenset(holders), True))
    folds = (
        Fold(batches[start:], takers, merges)
        for start in range(len(batches))
        for takers, merges in ways
        if all(batch.operands <= takers and not batch.is_summed for batch in batches[start:])
    )
    return next(folds, Fold())


def loop(
    function: Callable[..., Results], operands: Sequence[jax.Array], batches: Batches
) -> Results:
    if not batches:
        return function(*operands)
    batch, mapped = batches[0], {at: operands[at] for at in batches[0].operands}

    def one(element: dict[int, jax.Array]) -> Results:
        return loop(function, [element.get(at, x) for at, x in enumerate(operands)], batches[1:])

    if not batch.is_summed:
        return lax.scan(lambda _, element: (None, one(element)), None, mapped, batch.size)[1]

    def add(totals: Results, element: dict[int, jax.Array]) -> tuple[Results, None]:
        return [total + x for total, x in zip(totals, one(element), strict=True)], None

    types = jax.eval_shape(one, {at: x[0] for at, x in mapped.items()})
    zeros: Results = [jnp.zeros_like(operands[0], x.dtype, x.shape) for x in types]
    return lax.scan(add, zeros, mapped, batch.size)[0]


def mapped_over(batches: Batches, function: Callable[..., Results]) -> Callable[..., Results]:
    """A function of one element, under a `vmap` for each batch."""

    def run(*operands: jax.Array) -> Results:
        mapped = function
        for batch in reversed(batches):
            dims = [0 if at in batch.operands else None for at in range(len(operands))]
            mapped = jax.vmap(mapped, dims)
        return mapped(*operands)

    return run


def with_more_tokens(
    bind: Callable[..., Results],
    operands: Results,
    dims: Sequence[int | None],
    has_tokens: Sequence[bool],
) -> tuple[Results, list[int]] | None:
    """A layer's rule for `vmap`, unless its weights are mapped.

    As a batch, its backward pass would make the weights' gradients once for each element.
    """
    triples = [*zip(operands, dims, has_tokens, strict=True)]
    if any(dim is not None and not is_own for _, dim, is_own in triples):
        return None
    tokens, their_dims = zip(*((x, dim) for x, dim, is_own in triples if is_own), strict=True)
    stacked = iter(jax.vmap(lambda *x: x, their_dims)(*tokens))
    results = bind(*(next(stacked) if is_own else x for x, _, is_own in triples))
    return results, [0] * len(results)
