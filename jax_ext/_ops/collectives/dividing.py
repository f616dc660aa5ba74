"""Divides a call's arrays among launches."""

import itertools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_ext._base.mesh_types import is_partitioned
from jax_ext._dispatch.primitives import Results
from jax_ext._dispatch.topology import has_multicast
from jax_ext._ops.collectives.algorithm import (
    Algorithm,
    choose_algorithm,
    push_in_rounds,
)
from jax_ext._ops.collectives.launch import in_packets, launch, packets_of
from jax_ext._ops.collectives.reference import CollectiveParams, Pattern, mean_scale

_REDUCED = ("float32", "bfloat16", "float16", "int32", "uint32")
_MOST_LEAVES = 256  # Of one launch, whose parameters have 32 bytes or so for each.
_LEAST_SWITCH_RANKS = 4  # With fewer, a rank sends the switch more than it would send its peers.


def why_unsupported(x: Any, collective: CollectiveParams) -> str | None:
    if collective.pattern.reduces and x.dtype.name not in _REDUCED:
        return f"the kernel reduces {', '.join(_REDUCED)}, not {x.dtype}"
    if is_partitioned(x):
        return "an Explicit mesh axis splits the operand"
    return None


def with_kernels(arrays: Results, collective: CollectiveParams) -> Results:
    if collective.pattern == Pattern.ALL_REDUCE:
        return _launch_all(arrays, collective)
    return in_packets(arrays, collective, lambda padded: _launch_all(padded, collective))


def by_kind[K: Hashable](
    arrays: Results, kind: Callable[[jax.Array], K], run: Callable[[K, Results], Results]
) -> Results:
    kinds, results = [*map(kind, arrays)], dict[int, jax.Array]()
    for own in dict.fromkeys(kinds):
        places = [at for at, other in enumerate(kinds) if other == own]
        for some in itertools.batched(places, _MOST_LEAVES):
            results.update(zip(some, run(own, [arrays[at] for at in some]), strict=True))
    return [results[at] for at in range(len(arrays))]


def _launch_all(arrays: Results, collective: CollectiveParams) -> Results:
    def kind(x: jax.Array) -> Callable[[Results, CollectiveParams], Results]:
        if _algorithm([x], collective).pushes:
            return _packed if collective.is_distant and collective.pattern.reduces else _pushed
        return _in_switch if _suits_switch(x, collective) else _direct

    return by_kind(arrays, kind, lambda run, some: run(some, collective))


def _algorithm(arrays: Sequence[Any], collective: CollectiveParams) -> Algorithm:
    """That of the largest."""
    tuning, packets = collective.tuning, max(packets_of(x, collective.pattern) for x in arrays)
    ranks = collective.team.size
    return choose_algorithm(collective.pattern, ranks, packets, tuning, tuning.multiprocessors)


def _direct(arrays: Results, collective: CollectiveParams) -> Results:
    return launch(arrays, collective, _algorithm(arrays, collective))


def _pushed(arrays: Results, collective: CollectiveParams) -> Results:
    if len(arrays) == 1:
        return _direct(arrays, collective)
    tuning, pattern = collective.tuning, collective.pattern
    packets = [packets_of(x, pattern) for x in arrays]
    chosen = push_in_rounds(pattern, collective.team.size, packets, tuning, tuning.multiprocessors)
    return launch(arrays, collective, chosen)


def _packed(arrays: Results, collective: CollectiveParams) -> Results:
    """On NCCL's host API, each array would be widened and reduced on its own."""
    plain = replace(collective, tuning=collective.tuning.for_new_arrays())
    return packed(arrays, collective, lambda x: _direct([x], plain)[0])


def packed(
    arrays: Results, collective: CollectiveParams, run: Callable[[jax.Array], jax.Array]
) -> Results:
    """Runs the collective once for each dtype, on its arrays' chunks laid end to end."""

    def run_together(_: object, some: Results) -> Results:
        rows = [x.reshape(*x.shape[: collective.pattern.scatters], -1) for x in some]
        ends = np.cumsum([x.shape[-1] for x in rows[:-1]], dtype=int)
        parts = zip(some, jnp.split(run(jnp.concatenate(rows, -1)), ends, -1), strict=True)
        return [part.reshape(collective.result_shape(x.shape)) for x, part in parts]

    return by_kind(arrays, lambda x: x.dtype, run_together)


def _suits_switch(x: jax.Array, collective: CollectiveParams) -> bool:
    tuning = collective.tuning
    # Scaled as a mean's terms are, small float16 numbers would lose bits.
    operations = ("sum",) if x.dtype == np.float16 else ("sum", "mean")
    return (
        collective.pattern == Pattern.ALL_REDUCE
        and collective.operation in operations
        and jnp.issubdtype(x.dtype, np.floating)
        and collective.team.size >= _LEAST_SWITCH_RANKS
        and x.nbytes >= tuning.switch_bytes
        and not (tuning.rank_order or tuning.symmetric or collective.is_distant)
        and has_multicast()
    )


def _in_switch(arrays: Results, collective: CollectiveParams) -> Results:
    """The switch only adds, so XLA scales a mean's terms, as `mean_with_lax` does."""
    total = replace(collective, operation="sum")
    chosen = _algorithm(arrays, collective)
    if collective.operation == "sum":
        return launch(arrays, total, chosen, in_switch=True)
    ranks, scale = collective.team.size, mean_scale(collective.team.size)
    sums = launch([x * scale for x in arrays], total, chosen, in_switch=True)
    return [(x.astype(np.float32) / (ranks * scale)).astype(x.dtype) for x in sums]
