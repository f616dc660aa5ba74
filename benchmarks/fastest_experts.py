"""Finds the fastest kernel of tokamax and Pallas for each product of an expert layer.

fastest_experts.py MODEL TOKENS

train_step.py runs it in a process of its own, so that the baseline compiles with empty caches too.
"""

import functools
import json
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import grouped_peers
import harness
import jax
import jax.numpy as jnp
import numpy as np
from grouped_peers import PASSES

from jax_ext._testing import timer
from jax_ext._testing.decoder import MODELS, Config, ops

CALLS, ROUNDS = 8, 3


def layer(config: Config, names: list[list[str]]) -> Any:
    """`names` are what this script printed."""
    peers = _peers()
    products = {
        shape: ops.grouped(*(peers[name][which] for name, which in zip(own, PASSES, strict=True)))
        for shape, own in zip(_shapes(config), names, strict=True)
    }
    return functools.partial(
        ops.plain_experts, ragged_dot=lambda x, w, sizes: products[w.shape[1:]](x, w, sizes)
    )


def _peers() -> dict[str, Any]:
    peers = {f"Pallas {x}": grouped_peers.with_pallas(*x) for x in grouped_peers.PALLAS_SETTINGS}
    tokamax = grouped_peers.with_tokamax()
    return peers | ({"tokamax": tokamax} if tokamax else {})


def _shapes(config: Config) -> list[tuple[int, int]]:
    return [(config.hidden, 2 * config.width), (config.width, config.hidden)]


def _fastest(rows: int, experts: int, k: int, n: int) -> list[str]:
    (floats,) = harness.random_inputs([(rows, k), (experts, k, n), (rows, n)], most=1)
    sizes = np.random.default_rng(0).multinomial(rows, [1 / experts] * experts)
    arrays, chosen = (*floats, jnp.asarray(sizes)), []
    compiling: dict[str, Any] = {which: {} for which in PASSES}
    with ThreadPoolExecutor() as threads:
        for name, peer in _peers().items():
            for which in PASSES:
                try:
                    lowered = jax.jit(peer[which]).lower(*arrays)
                except (ValueError, NotImplementedError):  # A block does not divide, or fit.
                    continue
                compiling[which][name] = threads.submit(_ready, lowered, arrays)
    for which, programs in compiling.items():
        for name in [name for name, x in programs.items() if x.exception()]:
            print(f"  {k}x{n} {which}: {name} fails, {programs.pop(name).exception()!s:.200}")
        times = _times({name: x.result() for name, x in programs.items()})
        print(f"  {k}x{n} {which}, us:", {name: round(us) for name, us in times.items()})
        chosen.append(min(times, key=times.__getitem__))
    return chosen


def _ready(lowered: Any, arrays: Any) -> Any:
    """Mosaic may finish compiling only in the first call."""
    call = functools.partial(lowered.compile(), *arrays)
    jax.block_until_ready(call())
    return call


def _times(calls: dict[str, Any]) -> dict[str, float]:
    """Of those that agree with the first. By wall time, as Mosaic's timer fails on JAX 0.12.1."""

    def turn(call: Any) -> None:
        jax.block_until_ready([call() for _ in range(CALLS)])

    want = next(iter(calls.values()))()
    turns = {
        name: functools.partial(turn, call)
        for name, call in calls.items()
        if harness.distance(call(), want) < harness.TOLERANCE
    }
    return {name: us / CALLS for name, us in timer.medians(turns, timer.wall, ROUNDS).items()}


def main(config: Config, tokens: int) -> None:
    rows = tokens * config.choices
    print(json.dumps([_fastest(rows, config.experts, *shape) for shape in _shapes(config)]))


if __name__ == "__main__":
    main(MODELS[sys.argv[1]], int(sys.argv[2]))
