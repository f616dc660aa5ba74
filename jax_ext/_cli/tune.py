"""Times each route of psum on these GPUs, and writes the thresholds for collective_tuning."""

import json
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import Mesh

import jax_ext
from jax_ext import _native
from jax_ext._cli import job
from jax_ext._cli.chain import chain, microseconds, on_every_device
from jax_ext._ops.collectives.algorithm import PACKET_BYTES, choose_algorithm, link_bytes
from jax_ext._ops.collectives.reference import Pattern
from jax_ext._ops.collectives.tuning import Tuning
from jax_ext._testing.check import AXIS
from jax_ext._testing.processes import say

NEVER = 1 << 62
_SIZES = [1 << x for x in (*range(13, 22), 23, 25, 27)]
_BLOCKS = (8, 16, 32, 48)
_SLACK = 1.03  # Fewer blocks are worth so much time.
_ROUTES: dict[str, dict[str, Any]] = {
    "one shot": {"push_bytes": NEVER, "one_shot_bytes": NEVER},
    "two shots": {"push_bytes": NEVER, "one_shot_bytes": 0},
    "direct": {"push_bytes": 0, "rank_order": True},
    "switch": {"push_bytes": 0, "switch_bytes": 0},
}

type Times = Mapping[int, Mapping[str, float]]  # By an array's bytes, and by the route.


def run(path: Path) -> int:
    hardware, mesh = job.hardware(), job.meshes()[0]
    ranks = mesh.shape[AXIS]
    why_not = "it takes two or more GPUs" if ranks == 1 or not job.on_gpus() else None
    if why_not := why_not or job.why_unfused(mesh):
        sys.exit(f"There are no routes to choose among: {why_not}.")
    say(f"JAX {jax.__version__} on {job.describe(hardware)}\npsum of bfloat16, in us a call:")
    # All ranks' blocks must fit at once.
    room = jax_ext.multiprocessor_count() // (mesh.size if hardware["ranks_share_a_gpu"] else 1)
    with jax_ext.Runtime():
        ways = {x: _ROUTES["direct"] | {"max_blocks": x} for x in _BLOCKS if x <= room}
        by_blocks = _measure(mesh, _SIZES[-2], {f"{x} blocks": way for x, way in ways.items()})
        blocks = min(
            x for x in ways if by_blocks[f"{x} blocks"] <= _SLACK * min(by_blocks.values())
        )
        times = {size: _measure(mesh, size, _routes(size, ranks, blocks)) for size in _SIZES}
    # The times are the slowest process's, so all find the same.
    text = json.dumps(thresholds(times, ranks) | {"max_blocks": blocks}, indent=2) + "\n"
    if jax.process_index() == 0:
        path.write_text(text)
    say(f"{text}Trace within jax_ext.collective_tuning({str(path)!r}), on every rank.")
    return 0


def thresholds(times: Times, ranks: int) -> dict[str, int]:
    """A push serves up to the size where it first loses, and the switch from where it last has."""

    def sent(size: int) -> int:
        return link_bytes(Pattern.ALL_REDUCE, ranks, size // PACKET_BYTES)

    def best(size: int, *routes: str) -> float:
        return min(times[size].get(route, NEVER) for route in routes)

    push = one_shot = 0
    switch = NEVER
    for size in sorted(times):
        if best(size, "one shot", "two shots") >= best(size, "direct"):
            break
        push = (ranks - 1) * size if "two shots" not in times[size] else sent(size)
    for size in sorted(times):
        if best(size, "one shot") >= best(size, "two shots", "direct"):
            break
        one_shot, push = (ranks - 1) * size - sent(size), max(push, (ranks - 1) * size)
    for size in sorted(times, reverse=True):
        if best(size, "switch") >= best(size, "direct"):
            break
        switch = size
    return {"push_bytes": push, "one_shot_bytes": max(one_shot, 0), "switch_bytes": switch}


def _routes(size: int, ranks: int, blocks: int) -> dict[str, dict[str, Any]]:
    """Without the pushes that would not fit the mailboxes."""
    routes: dict[str, Any] = {
        name: settings | {"max_blocks": blocks} for name, settings in _ROUTES.items()
    }
    for name in ("one shot", "two shots"):
        tuning, packets = Tuning(**routes[name]), size // PACKET_BYTES
        chosen = choose_algorithm(Pattern.ALL_REDUCE, ranks, packets, tuning, blocks)
        if not chosen.pushes or chosen.shares_result != (name == "two shots"):
            del routes[name]
    return routes


def _measure(mesh: Mesh, size: int, routes: Mapping[str, Mapping[str, Any]]) -> dict[str, float]:
    make_inputs, chains = on_every_device(lambda: [jnp.ones(size // 2, jnp.bfloat16)], mesh), {}
    with job.deadline():
        for name, settings in routes.items():

            def total(x: jax.Array, settings: Mapping[str, Any] = settings) -> Any:
                with jax_ext.collective_tuning(**settings):
                    return jax_ext.psum(x, AXIS)

            before, calls = _native.counters()["switch_calls"], chain(total, mesh)
            jax.block_until_ready(calls(make_inputs()))
            if name != "switch" or _native.counters()["switch_calls"] > before:
                chains[name] = calls
        times = microseconds(chains, make_inputs())
    say(f"{size >> 10:7} KiB: " + ", ".join(f"{name} {us:.1f}" for name, us in times.items()))
    return times
