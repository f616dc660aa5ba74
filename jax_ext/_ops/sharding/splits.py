"""Chooses how a product of sharded operands divides between the devices."""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

import jax

# Computes on one device's shards. The first argument adds partial results over the devices, and is
# None if the results are already complete.
type Total = Callable[[jax.Array], jax.Array]
type OnShards = Callable[[Total | None, Sequence[jax.Array]], Sequence[jax.Array]]


class Subscripts(NamedTuple):
    """A letter for each dimension, as in `einsum`. All results have the same."""

    operands: tuple[str, ...]
    result: str
    whole: str = ""  # Dimensions of which each device needs all.

    @property
    def summed(self) -> str:
        letters = dict.fromkeys("".join(self.operands))
        return "".join(x for x in letters if x not in self.result and x not in self.whole)


class Array[Split](NamedTuple):
    shape: Sequence[int]
    splits: Sequence[Split | None]  # For each dimension.


def choose[Split: Hashable](
    subscripts: Subscripts,
    operands: Sequence[Array[Split]],
    result: Array[Split],
    parts: Callable[[Split], int],
    are_independent: Callable[[Sequence[Split]], bool],
) -> dict[str, Split]:
    """The split of each dimension that gets one, so that as little as possible has to move.

    A split comes first if more arrays already have it. Among equals an operand's beats the
    result's, as leaving it would gather the operand, and then the finer one and the larger array.
    """
    holders: dict[tuple[str, Split], list[int]] = {}
    sizes = [*(math.prod(operand.shape) for operand in operands), 0]
    all_letters = [*subscripts.operands, subscripts.result]
    for letters, array, size in zip(all_letters, [*operands, result], sizes, strict=True):
        for letter, side, split in zip(letters, array.shape, array.splits, strict=True):
            if split is None or letter in subscripts.whole:
                continue
            # XLA pads an uneven shard with anything, which a sum must not see.
            if letter in subscripts.result or side % parts(split) == 0:
                holders.setdefault((letter, split), []).append(size)

    def worth(candidate: tuple[str, Split]) -> tuple[int, ...]:
        held = holders[candidate]
        return len(held), any(held), parts(candidate[1]), sum(held)

    chosen: dict[str, Split] = {}
    for letter, split in sorted(holders, key=worth, reverse=True):
        if letter not in chosen and are_independent([*chosen.values(), split]):
            chosen[letter] = split
    return chosen
