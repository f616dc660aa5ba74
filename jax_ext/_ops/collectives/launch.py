"""Launches the kernels of ffi/kernels/collectives."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_ext import _native
from jax_ext._base.mesh_types import is_partitioned
from jax_ext._compiler.headers import KERNELS
from jax_ext._dispatch.team import Team
from jax_ext._kernel.buffer import Buffer
from jax_ext._kernel.decorator import kernel
from jax_ext._kernel.launch import Builtin, Launch
from jax_ext._kernel.shared import Shared
from jax_ext._ops.collectives.algorithm import PACKET_BYTES, THREADS, Algorithm, choose_algorithm
from jax_ext._ops.collectives.reference import CollectiveParams, Pattern

_REDUCED = ("float32", "bfloat16", "float16", "int32", "uint32")
# In the order of reduction.cuh, with the values of nccl.h.
_NCCL_OPERATIONS = {"sum": 0, "max": 2, "min": 3, "mean": 0}
_NCCL_AVERAGE = 4
_NCCL_TYPES = {"uint8": 1, "int32": 2, "uint32": 3, "float32": 7}
_ROUTES = np.dtype([("destinations", "i1", 8), ("sources", "i1", 8)])


def why_unsupported(x: Any, collective: CollectiveParams) -> str | None:
    if collective.pattern.reduces and x.dtype.name not in _REDUCED:
        return f"the kernel reduces {', '.join(_REDUCED)}, not {x.dtype}"
    if is_partitioned(x):
        return "an Explicit mesh axis splits the operand"
    if collective.team.size > _native.MAX_RANKS:
        return f"the kernel takes groups of up to {_native.MAX_RANKS}, not {collective.team.size}"
    return None


def with_kernel(x: jax.Array, collective: CollectiveParams) -> jax.Array:
    if collective.pattern == Pattern.ALL_REDUCE:
        return _launch(x, collective)
    # Each chunk must start on a packet. XLA fuses the padding with the operations around it.
    chunks, shape = x.shape[: collective.pattern.scatters], x.shape[collective.pattern.scatters :]
    count = math.prod(shape)
    per_packet = 8 * PACKET_BYTES // Buffer(8, x.dtype).nbytes
    rows = x.reshape(*chunks, count)
    y = _launch(jnp.pad(rows, [(0, 0)] * len(chunks) + [(0, -count % per_packet)]), collective)
    return y[..., :count].reshape(collective.result_shape(x.shape))


def _launch(x: jax.Array, collective: CollectiveParams) -> jax.Array:
    pattern, tuning = collective.pattern, collective.tuning
    packets = -(-Buffer(x.shape[pattern.scatters :], x.dtype).nbytes // PACKET_BYTES)
    chosen = choose_algorithm(
        pattern, collective.team.size, packets, tuning, tuning.multiprocessors
    )
    file = "push" if chosen.pushes else "direct_reduce" if pattern.reduces else "direct_copy"
    return _kernel(file, f"jax_ext_{collective.name}")(x, collective=collective, chosen=chosen)


@functools.cache
def _kernel(file: str, name: str) -> Callable[..., jax.Array]:
    source = KERNELS / "collectives" / f"{file}.cu"
    return kernel(source, name=name, options=[f"-DKERNEL={name}"])(_describe)


def _describe(x: Buffer, *, collective: CollectiveParams, chosen: Algorithm) -> Launch:
    team, pattern, packets = collective.team, collective.pattern, chosen.packets
    in_place = chosen.shares_result and not chosen.pushes
    y = x if in_place else Buffer(collective.result_shape(x.shape), x.dtype)
    whole = max(x.nbytes, y.nbytes) // PACKET_BYTES
    routes = np.full((2, 8), -1, np.int8)
    for source, destination in collective.pairs:
        routes[0, source], routes[1, destination] = destination, source
    (packed_routes,) = routes.reshape(-1).view(_ROUTES)

    args: list[object]
    shared_memory = 0
    if chosen.pushes:
        block_packets = -(-packets // chosen.blocks)
        args = [team, x, y, whole, packets, block_packets, packed_routes]
        shared_memory = pattern.reduces * team.size * block_packets * PACKET_BYTES
    elif pattern.reduces:
        args = [team, Shared(x, symmetric=collective.tuning.symmetric), y, whole, packets]
    else:
        args = [team, x, Shared(y), packets, packed_routes]

    element = x.dtype if pattern.reduces else np.dtype(np.uint8)
    is_float = jnp.issubdtype(element, np.floating)
    wide = _accumulator(element, collective.operation)
    converts = is_float and wide != element
    # Converting also scales a mean's terms. Otherwise NCCL does.
    averages = collective.operation == "mean" and not converts
    chunk_bytes = x.nbytes // (team.size if pattern.scatters else 1)
    return Builtin(
        method=chosen.in_words,
        args=args,
        outputs=y,
        grid=chosen.blocks,
        block=chosen.threads,
        shared_memory=shared_memory,
        constants={
            **reduction_constants(team, element, collective.operation),
            **exchange_constants(chosen, pattern, x.nbytes % PACKET_BYTES),
        },
        starts_early=chosen.pushes,
        host_call=(
            int(pattern),
            chunk_bytes // element.itemsize,
            _NCCL_TYPES[wide.name],
            _NCCL_AVERAGE if averages else _NCCL_OPERATIONS[collective.operation],
            element.itemsize if converts else 0,
            *(routes[0, : team.size].tolist() if pattern == Pattern.PERMUTE else ()),
        ),
    )


def reduction_constants(team: Team, dtype: np.dtype, operation: str = "sum") -> dict[str, object]:
    """For reduction.cuh."""
    return {
        "RANKS": team.size,
        "OPERATION": list(_NCCL_OPERATIONS).index(operation),
        "IS_FLOAT": jnp.issubdtype(dtype, np.floating),
        "T": dtype,
        "Wide": _accumulator(dtype, operation),
    }


def exchange_constants(
    chosen: Algorithm, pattern: Pattern, tail_bytes: int = 0
) -> dict[str, object]:
    """For exchange.cuh and push.cuh."""
    return {
        "THREADS": THREADS,
        "ITEMS": chosen.items,
        "TAIL_BYTES": tail_bytes,
        "SCATTERS": pattern.scatters or chosen.shares_result,
        "REDUCES": pattern.reduces,
        "SHARES_RESULT": chosen.shares_result,
        "PERMUTES": pattern == Pattern.PERMUTE,
    }


def _accumulator(dtype: np.dtype, operation: str) -> np.dtype:
    if jnp.issubdtype(dtype, np.floating):
        return np.dtype(np.float32 if operation in ("sum", "mean") else np.int32)
    # Signed sums use unsigned arithmetic, where overflow is defined to wrap.
    return np.dtype(np.uint32) if operation == "sum" and dtype == np.int32 else dtype
