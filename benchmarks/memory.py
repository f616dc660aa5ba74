"""The host's time to allocate a symmetric array, and to share an array with NumPy."""

import argparse
import functools
from typing import Any

import harness
import jax
import numpy as np
from jax import P

import jax_ext
from jax_ext._testing import processes, timer

ALLOCATION_TARGET_US, SHARING_TARGET = 200, 2.0


def allocation() -> None:
    split = jax.NamedSharding(jax.make_mesh((jax.device_count(),), ("x",)), P("x"))
    shape = (jax.device_count(), 1 << 18)
    empty = functools.partial(jax_ext.symmetric.empty, shape, np.float32, split)
    empty()
    before = jax_ext.memory_stats()
    times = list(timer.wall([empty] * 10_000))
    assert jax_ext.memory_stats() == before
    median, tail = np.percentile(times, [50, 99])
    processes.say(
        f"symmetric.empty of 1 MiB a shard, {jax.process_count()} processes: {median:.0f} us "
        f"{harness.below(median, ALLOCATION_TARGET_US)}, and {tail:.0f} us at the 99th percentile"
    )


def sharing(device: object) -> None:
    hosts = [jax_ext.host_empty(size, np.uint8) for size in (1 << 10, 1 << 30)]
    share = functools.partial(jax_ext.from_numpy, device=device, copy=False)
    view = functools.partial(jax_ext.to_numpy, copy=False)
    cases: list[tuple[Any, Any]] = [(share, hosts), (view, list(map(share, hosts)))]
    for function, arrays in cases:
        small, large = (
            np.median(list(timer.wall([functools.partial(function, x)] * 2000))) for x in arrays
        )
        print(
            f"{function.func.__name__} on {device}: 1 KiB {small:.0f} us, 1 GiB {large:.0f} us, "
            f"ratio {large / small:.2f} {harness.below(large / small, SHARING_TARGET)}"
        )


def measure(_: argparse.Namespace) -> None:
    harness.start()
    with jax_ext.Runtime():
        allocation()
        if jax.process_count() == 1:
            sharing(jax.devices()[0])
            sharing(jax.devices("cpu")[0])


if __name__ == "__main__":
    processes.main(measure, argparse.ArgumentParser(description=__doc__))
