"""The host's time to allocate a symmetric array, and to share an array with NumPy."""

import argparse
import functools
import statistics
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import timing
from jax import P

import jax_ext
from jax_ext._testing import processes

ALLOCATION_TARGET_US, SHARING_TARGET = 200, 2.0


def microseconds(make: Callable[[], object], rounds: int) -> list[float]:
    """The time to make something and drop it."""
    times = []
    for _ in range(rounds):
        start = time.perf_counter()
        make()
        times.append(1e6 * (time.perf_counter() - start))
    return times


def verdict(figure: float, target: float) -> str:
    return f"target {target}, {'met' if figure < target else 'MISSED'}"


def allocation() -> str:
    split = jax.NamedSharding(jax.make_mesh((jax.device_count(),), ("x",)), P("x"))
    shape = (jax.device_count(), 1 << 18)
    empty = functools.partial(jax_ext.symmetric.empty, shape, np.float32, split)
    empty()
    before = jax_ext.memory_stats()
    times = microseconds(empty, 10_000)
    assert jax_ext.memory_stats() == before
    median, tail = np.percentile(times, [50, 99])
    return (
        f"symmetric.empty of 1 MiB a shard, {jax.process_count()} processes: {median:.0f} us "
        f"({verdict(median, ALLOCATION_TARGET_US)}), and {tail:.0f} us at the 99th percentile"
    )


def sharing(device: object) -> None:
    hosts = [jax_ext.host_empty(size, np.uint8) for size in (1 << 10, 1 << 30)]
    share = functools.partial(jax_ext.from_numpy, device=device, copy=False)
    view = functools.partial(jax_ext.to_numpy, copy=False)
    cases: list[tuple[Any, Any]] = [(share, hosts), (view, list(map(share, hosts)))]
    for function, arrays in cases:
        small, large = (
            statistics.median(microseconds(functools.partial(function, x), 2000)) for x in arrays
        )
        print(
            f"{function.func.__name__} on {device}: 1 KiB {small:.0f} us, 1 GiB {large:.0f} us, "
            f"ratio {large / small:.2f} ({verdict(large / small, SHARING_TARGET)})"
        )


def measure(_: argparse.Namespace) -> None:
    with jax_ext.Runtime():
        result = allocation()
        if jax.process_index() == 0:
            timing.start()
            print(result)
        if jax.process_count() == 1:
            sharing(jax.devices()[0])
            sharing(jax.devices("cpu")[0])


if __name__ == "__main__":
    processes.main(measure, argparse.ArgumentParser(description=__doc__))
