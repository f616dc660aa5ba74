"""Device time by CUPTI, for several implementations in turn."""

import os
import statistics
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
from jax.experimental.mosaic.gpu import profiler

type Inputs = Sequence[jax.Array]

# So much more than the L2 cache that whatever stays there, under any policy, hardly helps.
_ROTATED_BYTES = 1 << 30


def start() -> None:
    """Prints what is being measured on, and forbids fallbacks."""
    if jax.default_backend() != "gpu":
        sys.exit("The benchmarks need a Hopper GPU.")
    os.environ["JAX_EXT_STRICT"] = "1"
    print(f"{jax.devices()[0].device_kind}, JAX {jax.__version__}", flush=True)


def random_inputs(shapes: Sequence[tuple[int, ...]], dtype: str, most: int = 8) -> list[Inputs]:
    """Sets of normal random arrays. Zeros would run faster, as they draw less power."""
    keys = iter(jax.random.split(jax.random.key(0), most * len(shapes)))
    sets: list[Inputs] = []
    while len(sets) < most and sum(x.nbytes for xs in sets for x in xs) < _ROTATED_BYTES:
        sets.append([jax.random.normal(next(keys), shape, dtype) for shape in shapes])
    return sets


def over_sets(function: Callable[..., Any]) -> Callable[[list[Inputs]], Any]:
    return jax.jit(lambda sets: [function(*inputs) for inputs in sets])


def device_microseconds(
    programs: Mapping[str, Callable[[list[Inputs]], Any]], sets: list[Inputs], rounds: int = 5
) -> dict[str, float]:
    """The median kernel time of a call, in short bursts. The order turns round each time."""
    times: dict[str, list[float]] = {name: [] for name in programs}
    for turn in range(rounds):
        for name in list(programs)[:: -1 if turn % 2 else 1]:
            _, burst = profiler.measure(programs[name], iterations=max(2, 8 // len(sets)))(sets)
            assert burst, f"{name} ran no kernel"
            times[name] += burst
    return {name: 1e3 * statistics.median(ms) / len(sets) for name, ms in times.items()}


def verdict(ratio: float, target: float | None) -> str:
    if target is None:
        return f"{ratio:.3f}"
    return f"{ratio:.3f} (target {target}, {'met' if ratio >= target else 'MISSED'})"
