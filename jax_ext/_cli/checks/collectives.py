"""Checks of the built-in collectives, at sizes that reach each of their algorithms."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
from jax.typing import DTypeLike

import jax_ext
from jax_ext._cli.checks.check import BF16, Check, Comparison, Needs, on_each, whole_numbers
from jax_ext._cli.job import AXIS

# An all-reduce's bytes: for one shot, for two shots (from 3 ranks on), and for the direct kernel.
REDUCED_BYTES = {"4 KiB": 4 << 10, "512 KiB": 512 << 10, "2 MiB": 2 << 20}
# The others' bytes over all their chunks: for a push, and for the direct kernel.
MOVED_BYTES = {"4 KiB": 4 << 10, "3 MiB": 3 << 20}


def checks(ranks: int) -> Iterator[Check]:
    def at_each_size(
        name: str,
        dtype: DTypeLike,
        expect: Callable[[np.ndarray], np.ndarray],
        *arguments: Any,
        sizes: dict[str, int] = MOVED_BYTES,
        chunks: tuple[int, ...] = (),
        share: int = 1,
        tolerance: float = 0,
    ) -> Iterator[Check]:
        for case, size in sizes.items():
            # An odd count ends inside a packet.
            count = size // np.dtype(dtype).itemsize // share - 1 | 1
            comparison = Comparison(
                lambda x: getattr(jax_ext, name)(x, AXIS, *arguments),
                whole_numbers(ranks, (*chunks, count), dtype=dtype, limit=100),
                expect,
                tolerance,
            )
            yield Check((name,), case, Needs.PEERS, comparison.back_to_back())

    reduced: dict[str, Any] = {"sizes": REDUCED_BYTES}
    yield from at_each_size("psum", BF16, lambda x: on_each(ranks, x.sum(0)), **reduced)
    yield from at_each_size(
        "pmean", np.float32, lambda x: on_each(ranks, x.mean(0)), **reduced, tolerance=1e-6
    )
    yield from at_each_size("pmax", np.int32, lambda x: on_each(ranks, x.max(0)), **reduced)
    yield from at_each_size("pmin", np.float16, lambda x: on_each(ranks, x.min(0)), **reduced)

    chunked: dict[str, Any] = {"chunks": (ranks,), "share": ranks}
    ring = [(rank, (rank + 1) % ranks) for rank in range(ranks)]
    yield from at_each_size("all_gather", BF16, lambda x: on_each(ranks, x), share=ranks)
    yield from at_each_size("psum_scatter", np.float32, lambda x: x.sum(0), **chunked)
    yield from at_each_size("all_to_all", np.int32, lambda x: x.swapaxes(0, 1), 0, 0, **chunked)
    yield from at_each_size("ppermute", np.float32, lambda x: np.roll(x, 1, 0), ring)

    if ranks > 2 and ranks % 2 == 0:
        halves = [list(range(first, ranks, 2)) for first in (0, 1)]
        comparison = Comparison(
            lambda x: jax_ext.all_gather(x, AXIS, axis_index_groups=halves),
            whole_numbers(ranks, (1000,), limit=100),
            lambda x: x[np.array(halves * (ranks // 2))],
        )
        yield Check(("all_gather",), "in two groups", Needs.PEERS, comparison.back_to_back())
