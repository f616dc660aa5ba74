"""Wall time of calls that XLA can neither merge nor drop."""

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import P, lax
from jax.sharding import Mesh

from jax_ext._cli import job

CALLS, ROUNDS = 32, 5
_ROUND_SECONDS, _MOST_RUNS = 0.05, 64

METHOD = (
    f"Wall time a call: the median of {ROUNDS} rounds in alternating order, in the slowest "
    f"process. A round queues a program of {CALLS} calls up to {_MOST_RUNS} times, for about "
    f"{_ROUND_SECONDS} s. Both sides get the same normal random bfloat16 inputs, on all devices at "
    "once, and these may stay in L2. After each call, one element of each float input is rewritten "
    "from the results, so that XLA can neither merge, drop nor overlap calls. Both times include "
    "those small kernels and the dispatch."
)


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


def _touched(x: jax.Array, never: jax.Array) -> jax.Array:
    if not jnp.issubdtype(x.dtype, jnp.floating):
        return x
    corner = x[(slice(1),) * x.ndim]
    return lax.dynamic_update_slice(
        x, jnp.where(never, jnp.zeros_like(corner), corner), [0] * x.ndim
    )


def microseconds(chains: Mapping[str, Any], inputs: Sequence[jax.Array]) -> dict[str, float]:
    """Collective. The chains must have run once, so that they are compiled."""

    def seconds_a_run(name: str, runs: int) -> float:
        nonlocal inputs
        job.gather(None)  # The processes start together.
        start = time.perf_counter()
        for _ in range(runs):
            inputs, _ = chains[name](inputs)
        jax.block_until_ready(inputs)
        return max(job.gather(time.perf_counter() - start)) / runs

    # Queued collectives can stall on the CPU.
    most = _MOST_RUNS if job.on_gpus() else 1
    runs = {name: min(int(_ROUND_SECONDS / seconds_a_run(name, 1)) + 1, most) for name in chains}
    times: dict[str, list[float]] = {name: [] for name in chains}
    for turn in range(ROUNDS):
        for name in list(chains)[:: -1 if turn % 2 else 1]:
            times[name].append(seconds_a_run(name, runs[name]))
    return {name: 1e6 * statistics.median(times[name]) / CALLS for name in chains}
