"""Programs of many calls that XLA can neither merge nor drop, and their times."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import P, lax
from jax.sharding import Mesh

from jax_ext._cli import job
from jax_ext._testing import timer

CALLS = 32
ROUNDS, ROUND_SECONDS, MOST_RUNS = 5, 0.05, 64


def on_every_device(function: Callable[..., Any], mesh: Mesh, **options: Any) -> Any:
    each = P(mesh.axis_names)
    mapped = jax.shard_map(function, mesh=mesh, in_specs=each, out_specs=each, check_vma=False)
    return jax.jit(mapped, **options)


def chain(function: Callable[..., Any], mesh: Mesh) -> Any:
    """From a list of inputs, which is donated, to that list and the last call's results."""

    def calls(inputs: Sequence[jax.Array]) -> Any:
        for _ in range(CALLS):
            # Without the barrier, XLA would compute only the elements that are read.
            results = lax.optimization_barrier(jax.tree.leaves(function(*inputs)))
            never = jnp.isnan(sum(y[(0,) * y.ndim] for y in results))
            inputs = [_touched(x, never) for x in inputs]
        return inputs, results

    return on_every_device(calls, mesh, donate_argnums=0)


def microseconds(chains: Mapping[str, Any], inputs: Any) -> dict[str, float]:
    """Collective. The chains must have run once, so that they are compiled."""

    def queue(name: str) -> None:
        nonlocal inputs
        for _ in range(runs[name]):
            inputs, _ = chains[name](inputs)
        jax.block_until_ready(inputs)

    turns, runs = (
        {name: functools.partial(queue, name) for name in chains},
        dict.fromkeys(chains, 1),
    )
    clock = functools.partial(timer.wall, gather=job.gather)
    most = MOST_RUNS if job.on_gpus() else 1  # Queued collectives can stall on the CPU.
    for name, once in timer.medians(turns, clock, 1).items():
        runs[name] = min(int(1e6 * ROUND_SECONDS / once) + 1, most)
    times = timer.medians(turns, clock, ROUNDS)
    return {name: times[name] / runs[name] / CALLS for name in chains}


def _touched(x: jax.Array, never: jax.Array) -> jax.Array:
    if not jnp.issubdtype(x.dtype, jnp.floating):
        return x
    corner = x[(slice(1),) * x.ndim]
    return lax.dynamic_update_slice(
        x, jnp.where(never, jnp.zeros_like(corner), corner), [0] * x.ndim
    )
