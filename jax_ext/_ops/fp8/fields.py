"""The operands and results of fp8's primitives, with a letter for each dimension.

Tokens are t and a stack s, each of any rank. Then rows in groups are m, groups g, a token's choices
c, sorted ones r, and the two halves of fused weights p. Features, which blocks divide, are k, n, o.
"""

import math
import string
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import PartitionSpec

from jax_ext._base.numerics import DType, ceil_div
from jax_ext._gemm import groups as grouping
from jax_ext._gemm.groups import RowGroups
from jax_ext._ops.fp8.formats import BLOCK, E4M3, Scaled

type Sides = Mapping[str, tuple[int, ...]]
_FEATURES = "kno"


class Field(NamedTuple):
    """With the dtype e4m3 it is `Scaled`, and so two arrays."""

    name: str
    letters: str
    dtype: DType
    spec: PartitionSpec | None = None  # How a result lies on an Explicit mesh.

    @property
    def is_matrix(self) -> bool:
        return sum(letter in _FEATURES for letter in self.letters) == 2

    def types(self, sides: Sides) -> list[jax.ShapeDtypeStruct]:
        shape = [side for letter in self.letters for side in sides[letter]]
        if self.dtype != E4M3:
            return [jax.ShapeDtypeStruct(shape, self.dtype)]
        blocks = [
            ceil_div(side, BLOCK if letter in _FEATURES else 1)
            for letter in self.letters
            for side in sides[letter]
        ]
        return [jax.ShapeDtypeStruct(shape, E4M3), jax.ShapeDtypeStruct(blocks, np.float32)]

    def flat(self, x: jax.Array) -> jax.Array:
        """As a matrix of rows, or a stack of weights."""
        if not self.is_matrix:
            return x.reshape(-1, x.shape[-1])
        split = x.ndim - (2 if self.letters[-2] == "p" else 1)
        start = x.ndim - 2 - ("p" in self.letters)
        return x.reshape(-1, math.prod(x.shape[start:split]), math.prod(x.shape[split:]))


def each_array(fields: Iterable[Field]) -> Iterator[Field]:
    return (field for field in fields for _ in range(1 + (field.dtype == E4M3)))


def by_name(fields: Sequence[Field], arrays: Iterable[Any]) -> tuple[dict[str, Any], list[Any]]:
    """Also the arrays that are left, which are groups."""
    rest = iter(arrays)
    found = {
        x.name: Scaled(next(rest), next(rest)) if x.dtype == E4M3 else next(rest) for x in fields
    }
    return found, [*rest]


def sides_of(fields: Sequence[Field], arrays: Sequence[Any]) -> Sides:
    sides: dict[str, tuple[int, ...]] = {}
    named = by_name(fields, arrays)[0]
    # Weights come first, as they show the rank of a stack.
    for field in sorted(fields, key=lambda x: not x.is_matrix):
        shape = jax.tree.leaves(named[field.name])[0].shape
        # One letter at most has a rank that is not known yet.
        ranks = {x: len(sides[x]) if x in sides else int(x not in "st") for x in field.letters}
        spare = len(shape) - sum(ranks.values())
        for letter, rank in ranks.items():
            rank += spare * (letter in "st" and letter not in sides)
            sides[letter], shape = shape[:rank], shape[rank:]
    return sides


def rule(
    operands: Sequence[Field], results: Sequence[Field], sides: Sides, whole: str, groups: RowGroups
) -> str:
    """Only whole blocks can be split along with their scales."""
    spare = iter(string.ascii_uppercase)

    def spelled(letter: str) -> str:
        if letter in "st" and letter not in whole:
            return "".join(next(spare) for _ in sides[letter])
        (side,) = sides[letter]
        is_uneven = letter in _FEATURES and (side % BLOCK or side == BLOCK)
        return "_" if is_uneven or letter in f"cp{whole}" else letter

    names = {letter: spelled(letter) for letter in sides}
    given, made = (
        ["".join(map(names.__getitem__, x.letters)) for x in each_array(fields)]
        for fields in (operands, results)
    )
    return grouping.rule(given, made, groups)
