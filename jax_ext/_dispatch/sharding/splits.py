"""Chooses how an operation on sharded operands divides between the devices."""

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from jax_ext._base.numerics import ceil_div
from jax_ext._dispatch.sharding.notation import Subscripts

# For each device, which part of a dimension it has.
type Split = tuple[int, ...]
type Splits = Mapping[str, Split]  # By a dimension's letter.


class Work(NamedTuple):
    """What there is to divide."""

    subscripts: Subscripts
    may_pad: bool  # Rows of anything may be added, whose results are dropped.
    sums: float  # For each result, the arrays of its size to add up if a contraction is split.
    is_heavy: bool = False  # Repeating it on several devices costs more than any transfer saves.


class Shard(NamedTuple):
    """One device's place in an operation."""

    sides: Mapping[str, int]  # Of the whole arrays.
    parts: Mapping[str, int]  # Of the dimensions that are split.
    results: Sequence[tuple[int, ...]]  # The shapes of what it makes, before any sum.
    scatters: Sequence[Mapping[str, str]]  # As in `Division`.
    part: Callable[[str], jax.Array]  # Which part of a dimension this device has.
    sum_along: Callable[[str, jax.Array], jax.Array]  # Over the devices that split a dimension.
    # Adds the parts of the result at a position over the devices. None if all are complete.
    total: Callable[[jax.Array, int], jax.Array] | None


type OnShards = Callable[[Shard | None, Sequence[jax.Array]], Sequence[jax.Array]]


class Array(NamedTuple):
    shape: Sequence[int]
    itemsize: int
    splits: Sequence[Split | None]  # For each dimension.


class Division(NamedTuple):
    splits: Splits  # Of the work.
    # For each result, by its dimension: a summed one whose devices each keep a part of the sum.
    scatters: Sequence[Mapping[str, str]]

    def of_result(self, at: int) -> Splits:
        pairs = self.scatters[at].items()
        finer = {x: _within(self.splits.get(x), self.splits[k]) for x, k in pairs}
        return {**self.splits, **finer}

    def shard(self, subscripts: Subscripts, shapes: Sequence[Sequence[int]], *rest: Any) -> Shard:
        """`rest` is the shard's `part`, `sum_along` and `total`."""
        sides = {letter: max(each) for letter, each in sides_of(subscripts, shapes).items()}
        counts = {letter: parts(split) for letter, split in self.splits.items()}
        results = [
            tuple(ceil_div(n, counts.get(x, 1)) for x, n in zip(letters, shape, strict=True))
            for letters, shape in zip(
                subscripts.results, shapes[len(subscripts.operands) :], strict=True
            )
        ]
        return Shard(sides, counts, results, self.scatters, *rest)


def parts(split: Split | None) -> int:
    return max(split) + 1 if split else 1


def sides_of(subscripts: Subscripts, shapes: Sequence[Sequence[int]]) -> dict[str, set[int]]:
    """`shapes` are the operands' and then the results'."""
    sides: dict[str, set[int]] = {}
    for letters, shape in zip(subscripts.arrays, shapes, strict=True):
        for letter, side in zip(letters, shape, strict=True):
            sides.setdefault(letter, set()).add(side)
    return sides


def choose(
    work: Work,
    operands: Sequence[Array],
    results: Sequence[Array],
    is_allowed: Callable[[Split], bool] = lambda split: True,
) -> Division:
    """The division that moves the fewest bytes, and then has the most devices share the work.

    Where both sides split a contraction alike, as many devices share the work as that allows.
    Gathering both sides may move less, but every device would then repeat the whole product. Heavy
    work is likewise shared by as many as the first array with each dimension allows.
    """
    subscripts, arrays = work.subscripts, [*operands, *results]
    given = [
        dict(zip(letters, array.splits, strict=True))
        for letters, array in zip(subscripts.arrays, arrays, strict=True)
    ]
    wanted = given[len(operands) :]
    sides = sides_of(subscripts, [array.shape for array in arrays])

    def options(letter: str) -> list[Split | None]:
        held = [splits[letter] for splits in given if letter in splits]
        # XLA pads an uneven shard with anything, which a sum must not see.
        may_pad = work.may_pad and letter in subscripts.results[0] and len(sides[letter]) == 1
        usable = [
            split
            for split in dict.fromkeys(x for split in held if split for x in _coarsenings(split))
            if is_allowed(split) and (may_pad or min(sides[letter]) % parts(split) == 0)
        ]
        return [None] if letter in subscripts.whole else [*usable, None]

    def scatters(splits: Splits, letters: str) -> dict[str, str]:
        first = subscripts.results.index(letters)  # Results of one shape stay together.
        return {
            letter: summed
            for letter, split in wanted[first].items()
            for summed in subscripts.summed(first)
            if summed in splits
            and split == _within(splits.get(letter), splits[summed])
            and min(sides[letter]) % parts(split) == 0
        }

    def with_scatters(splits: Splits) -> Division:
        return Division(splits, [scatters(splits, letters) for letters in subscripts.results])

    def cost(division: Division) -> tuple[float, int]:
        splits = division.splits
        moved = sum(
            _bytes(array) * _missing(held, splits)
            for array, held in zip(operands, given, strict=False)
        )
        for at, (result, letters) in enumerate(zip(results, subscripts.results, strict=True)):
            scattered = math.prod(parts(splits[x]) for x in division.scatters[at].values())
            share = _bytes(result) / math.prod(parts(splits.get(letter)) for letter in letters)
            reduced = math.prod(parts(splits.get(x)) for x in subscripts.summed(at)) // scattered
            moved += work.sums * share * (1 - 1 / scattered + 2 * (1 - 1 / reduced) / scattered)
            made = {letter: division.of_result(at).get(letter) for letter in letters}
            moved += _bytes(result) * _missing(made, wanted[at])
        return round(moved), -_devices(splits)

    choices = list(_independent([(x, options(x)) for x in sides], {}))
    agreed = {
        letter: split
        for letter in subscripts.summed(0)
        if sum(letter in x for x in set(subscripts.operands)) > 1
        and (split := given[0].get(letter))
        and all(held.get(letter, split) == split for held in given)
    }
    least = max((_devices(x) for x in choices if agreed and agreed.items() <= x.items()), default=1)
    if work.is_heavy:
        first = {x: split for held in given[::-1] for x, split in held.items()}
        least = max(_devices(x) for x in choices if x.items() <= first.items())
    return min((with_scatters(x) for x in choices if _devices(x) >= least), key=cost)


def _devices(splits: Splits) -> int:
    return math.prod(map(parts, splits.values()))


def _independent(
    options: Sequence[tuple[str, Sequence[Split | None]]], chosen: Splits
) -> Iterator[Splits]:
    """Each choice in which every combination of parts is on equally many devices."""
    if not options:
        yield chosen
        return
    (letter, splits), *rest = options
    for split in splits:
        more = {**chosen, letter: split} if split else chosen
        counts = [*map(parts, more.values())]
        places = np.ravel_multi_index([*more.values()], counts) if split else [0]
        if not split or not np.ptp(np.bincount(places, minlength=math.prod(counts))):
            yield from _independent(rest, more)


def _coarsenings(split: Split) -> Iterator[Split]:
    """Itself first, and then with neighbouring parts joined."""
    count = parts(split)
    return (tuple(x // n for x in split) for n in range(1, count) if count % n == 0)


def _within(outer: Split | None, inner: Split) -> Split:
    count = parts(inner)
    return tuple(a * count + b for a, b in zip(outer, inner, strict=True)) if outer else inner


def _bytes(array: Array) -> float:
    return math.prod(array.shape) * array.itemsize


def _missing(held: Mapping[str, Split | None], wanted: Mapping[str, Split | None]) -> float:
    """What a device receives when XLA reshards an array, as a fraction of the whole."""
    pairs = [(split, wanted.get(letter)) for letter, split in held.items()]
    before, after = (
        functools.reduce(_within, filter(None, side), None)
        for side in zip(*pairs or [(None, None)], strict=True)
    )
    if all(_refines(new, old) for old, new in pairs):
        return 0
    if all(_refines(old, new) for old, new in pairs):
        return 1 / parts(after) - 1 / parts(before)
    # Devices that hold the same part before also do so afterwards, as an all-to-all needs.
    if (
        before
        and after
        and parts(before) == parts(after) == len(set(zip(before, after, strict=True)))
    ):
        traded = max(parts(old) for old, new in pairs if old != new)
        return (1 - 1 / traded if parts(before) == traded else 1) / parts(before)
    return 1 - 1 / parts(before)  # XLA gathers the whole array.


def _refines(fine: Split | None, coarse: Split | None) -> bool:
    return not coarse or bool(fine and coarse in _coarsenings(fine))
