"""The collectives' records."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from jax import lax
from jax.typing import DTypeLike

import jax_ext
from jax_ext._testing.case import Case
from jax_ext._testing.check import AXIS, BF16, Comparison, Needs, on_each, ring, whole_operands

# A size is that of the larger of a rank's operand and result.
# An all-reduce's are for one shot, for two shots (from 3 ranks on), and for the direct kernel.
REDUCED_KIB = [4, 512, 2048]
MOVED_KIB = [4, 3072]  # For a push, and for the direct kernel.
TIMED_KIB = [16, 256, 4096, 65536]


def in_words(kib: int) -> str:
    return f"{kib} KiB" if kib < 1024 else f"{kib >> 10} MiB"


def _case(
    ranks: int, name: str, dtype: DTypeLike, expect: Callable[[np.ndarray], Any], **options: Any
) -> Case:
    parts = ranks if "tiled" in options else 1  # Of the larger array.

    def count(kib: int) -> int:
        """A part with an odd count ends inside a packet."""
        return parts * (1024 * kib // np.dtype(dtype).itemsize // parts - 1 | 1)

    return Case(
        name,
        Needs.PEERS,
        ours=functools.partial(getattr(jax_ext, name), axis_name=AXIS, **options),
        plain=functools.partial(getattr(lax, name), axis_name=AXIS, **options),
        baseline=f"lax.{name}",
        expect=expect,
        shapes=lambda count: [(count // ranks if name == "all_gather" else count,)],
        checked={in_words(kib): (count(kib),) for kib in (MOVED_KIB if options else REDUCED_KIB)},
        timed={in_words(kib): (kib * 512 // ranks // 8 * 8 * ranks,) for kib in TIMED_KIB},
        dtype=dtype,
        limit=100,
        tolerance=1e-6 if name == "pmean" else 0,
    )


def traded(x: np.ndarray) -> np.ndarray:
    """From an entry for each slice that a rank sends to one for each that it gets, and back."""
    return x.reshape(len(x), len(x), -1).swapaxes(0, 1).reshape(x.shape)


def cases(ranks: int) -> Iterator[Case]:
    case = functools.partial(_case, ranks)
    yield case("psum", BF16, lambda x: on_each(ranks, x.sum(0)))
    yield case("pmean", np.float32, lambda x: on_each(ranks, x.mean(0)))
    yield case("pmax", np.int32, lambda x: on_each(ranks, x.max(0)))
    yield case("pmin", np.float16, lambda x: on_each(ranks, x.min(0)))

    gather = case("all_gather", BF16, lambda x: on_each(ranks, x.ravel()), tiled=True)
    if ranks > 2 and ranks % 2 == 0:
        halves = [list(range(first, ranks, 2)) for first in (0, 1)]
        in_halves = Comparison(
            lambda x: jax_ext.all_gather(x, AXIS, axis_index_groups=halves),
            whole_operands(ranks, (1000,), limit=100),
            lambda x: x[np.array(halves * (ranks // 2))],
        )
        gather = dataclasses.replace(gather, variants={"in two groups": in_halves})
    yield gather
    yield case("psum_scatter", np.float32, lambda x: x.sum(0).reshape(ranks, -1), tiled=True)
    yield case("all_to_all", np.int32, traded, split_axis=0, concat_axis=0, tiled=True)
    yield case("ppermute", np.float32, lambda x: np.roll(x, 1, 0), perm=ring(ranks))
