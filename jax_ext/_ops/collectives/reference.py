"""What a collective does, and the same with `jax.lax`."""

import enum
import functools
import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax import lax
from jax.sharding import get_abstract_mesh

from jax_ext._dispatch.team import Team
from jax_ext._ops.collectives.tuning import Tuning


class Pattern(enum.IntEnum):
    """The values are stored in programs."""

    ALL_REDUCE = 0
    REDUCE_SCATTER = 1
    ALL_GATHER = 2
    ALL_TO_ALL = 3
    PERMUTE = 4

    @property
    def usual_name(self) -> str:
        return ("psum", "psum_scatter", "all_gather", "all_to_all", "ppermute")[self]

    @property
    def reduces(self) -> bool:
        return self in (Pattern.ALL_REDUCE, Pattern.REDUCE_SCATTER)

    @property
    def scatters(self) -> bool:
        return self in (Pattern.REDUCE_SCATTER, Pattern.ALL_TO_ALL)

    @property
    def gathers(self) -> bool:
        return self in (Pattern.ALL_GATHER, Pattern.ALL_TO_ALL)


@dataclass(frozen=True)
class CollectiveParams:
    """One collective, in the form that the kernels have.

    An array with a chunk for each rank has them along its first axis.
    """

    name: str
    pattern: Pattern
    team: Team
    tuning: Tuning
    operation: str = "sum"
    pairs: tuple[tuple[int, int], ...] = ()  # A permutation's sources and destinations.
    # Lowering sets these, when it has seen the program around the call.
    is_overlapped: bool = False
    is_distant: bool = False  # The ranks are known not to reach each other's memory.
    part_of: str = ""  # The call across hosts that it is a stage of. It is combined with no other.
    is_anchor: bool = False  # Other stages run beside it.
    later_ranks: int = 0  # Its result is then gathered among so many.

    def __repr__(self) -> str:
        return f"{self.name}({self.team}{f', {self.pairs}' if self.pairs else ''})"

    def result_shape(self, shape: tuple[int, ...]) -> tuple[int, ...]:
        return (self.team.size,) * self.pattern.gathers + shape[self.pattern.scatters :]


def with_lax(x: jax.Array, collective: CollectiveParams) -> jax.Array:
    axes, groups = collective.team._axes, collective.team._index_groups
    # Widened as the kernels do, so that every route rounds alike.
    widens = collective.pattern.reduces and x.dtype.name in ("bfloat16", "float16")
    y = x.astype(np.float32) if widens else x
    match collective.pattern:
        case Pattern.ALL_REDUCE if collective.operation == "mean":
            y = mean_with_lax(x, axes, groups)
        case Pattern.ALL_REDUCE:
            y = getattr(lax, collective.name)(y, axes, axis_index_groups=groups)
        case Pattern.REDUCE_SCATTER if collective.operation != "sum":  # Only a stage is such.
            terms = lax.all_to_all(y, axes, 0, 0, axis_index_groups=groups)
            is_mean = collective.operation == "mean"
            y = (terms / len(terms)).sum(0) if is_mean else getattr(terms, collective.operation)(0)
        case Pattern.REDUCE_SCATTER:
            y = lax.psum_scatter(y, axes, axis_index_groups=groups)
        case Pattern.ALL_GATHER:
            y = lax.all_gather(y, axes, axis_index_groups=groups)
        case Pattern.ALL_TO_ALL:
            y = lax.all_to_all(y, axes, 0, 0, axis_index_groups=groups)
        case Pattern.PERMUTE:
            rows = groups or [range(collective.team.size)]
            pairs = [(row[a], row[b]) for row in rows for a, b in collective.pairs]
            y = _ppermute_in_mesh_order(y, axes, pairs)
    return y.astype(x.dtype)


def mean_scale(count: int) -> float:
    return 0.5 ** (count - 1).bit_length()


def mean_with_lax(x: jax.Array, axis_name: Hashable, groups: Any) -> jax.Array:
    """Of floats. As in reduction.cuh, the terms are scaled so that their sum cannot overflow."""
    total = functools.partial(lax.psum, axis_name=axis_name, axis_index_groups=groups)
    names = axis_name if isinstance(axis_name, tuple | list) else [axis_name]
    count = math.prod(x.shape[name] for name in names if isinstance(name, int))
    count *= int(total(1, axis_name=tuple(name for name in names if not isinstance(name, int))))
    scale = mean_scale(count)
    wide = x.astype(np.float32) if x.dtype.itemsize < 4 else x
    return (total(wide * scale) / (count * scale)).astype(x.dtype)


def _ppermute_in_mesh_order(
    x: jax.Array, axes: tuple[str, ...], pairs: Sequence[tuple[int, int]]
) -> jax.Array:
    """lax refuses axes in any other order."""
    ordered = tuple(axis for axis in get_abstract_mesh().axis_names if axis in axes)
    indices = np.arange(lax.axis_size(axes)).reshape([lax.axis_size(axis) for axis in ordered])
    renumbered = indices.transpose([ordered.index(axis) for axis in axes]).ravel()
    return lax.ppermute(x, ordered, [renumbered[list(pair)].tolist() for pair in pairs])
