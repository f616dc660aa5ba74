"""Moves chunks straight between any ranks: by network_copy.cu, or by NCCL's host API."""

import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_ext import _native
from jax_ext._base.numerics import ceil_div
from jax_ext._compiler.headers import KERNELS
from jax_ext._dispatch import topology
from jax_ext._dispatch.gin import Links
from jax_ext._kernel.buffer import Buffer
from jax_ext._kernel.decorator import kernel
from jax_ext._kernel.launch import Builtin, Launch
from jax_ext._ops.collectives.algorithm import PACKET_BYTES, THREADS
from jax_ext._ops.collectives.launch import NCCL_TYPES, in_packets, packets_of
from jax_ext._ops.collectives.reference import CollectiveParams, Pattern

MOST_BLOCKS = 16
# As `Kind` in the kernel.
_KINDS, _SIZED = {Pattern.ALL_GATHER: 0, Pattern.ALL_TO_ALL: 1, Pattern.PERMUTE: 3}, 2
_EXCHANGE = np.dtype([("packets", "i8"), ("row_bytes", "i8"), ("kind", "i4")], align=True)

# Estimates for 400 Gb/s InfiniBand, in microseconds and in bytes a microsecond. None is measured.
TRIP, NETWORK_RATE = 6, 45e3
_MESSAGE, _BLOCK_RATE, NCCL_START = 0.5, 40e3, 20


def microseconds_by_gin(pattern: Pattern, ranks: int, chunk_bytes: int) -> float:
    lanes, most = _native.link_layout(ranks)
    if not (piece := min(chunk_bytes, most)):
        return math.inf
    peers, pieces = 1 if pattern == Pattern.PERMUTE else ranks - 1, ceil_div(chunk_bytes, piece)
    links = ceil_div(min(pieces, lanes) * peers, MOST_BLOCKS)  # Of one block.
    exchange = TRIP + piece / NETWORK_RATE + links * (_MESSAGE + 2 * piece / _BLOCK_RATE)
    return max(ceil_div(pieces, lanes) * exchange, TRIP + peers * chunk_bytes / NETWORK_RATE)


def microseconds_by_nccl(pattern: Pattern, ranks: int, chunk_bytes: int) -> float:
    """The ranks first compare their calls, by an all-gather."""
    peers = 1 if pattern == Pattern.PERMUTE else ranks - 1
    return NCCL_START + TRIP * (1 + math.log2(ranks)) + peers * chunk_bytes / NETWORK_RATE


def why_by_nccl(x: Any, collective: CollectiveParams) -> str | None:
    job = collective.pattern, collective.team.size, packets_of(x, collective.pattern) * PACKET_BYTES
    is_faster = microseconds_by_nccl(*job) < microseconds_by_gin(*job)
    return topology.why_no_windows() or ("that is expected to be faster" if is_faster else None)


def copy(x: jax.Array, collective: CollectiveParams) -> jax.Array:
    """Any pattern but a reduction."""
    tables = []
    if collective.pattern == Pattern.PERMUTE:
        tables = [jnp.asarray(_routes(collective))]
    run = _by_nccl if why_by_nccl(x, collective) else _by_gin
    return in_packets([x], collective, lambda xs: [run(*xs, *tables, collective=collective)])[0]


def copy_rows(x: jax.Array, rows: jax.Array, collective: CollectiveParams) -> jax.Array:
    """An all-to-all of each chunk's first rows. The others are undefined in the result.

    `rows` has the counts that go to each rank, and below them those that come from it.
    """
    run = _by_nccl if topology.why_no_windows() else _by_gin
    row_bytes = ceil_div(Buffer((8, *x.shape[2:]), x.dtype).nbytes, 8)
    static: dict[str, Any] = {"collective": collective, "row_bytes": row_bytes}
    return in_packets([x], collective, lambda xs: [run(*xs, rows, **static)])[0]


def _routes(collective: CollectiveParams) -> np.ndarray:
    """Each rank's destination, and below them each one's source."""
    routes = np.full((2, collective.team.size), -1, np.int32)
    for source, destination in collective.pairs:
        routes[0, source], routes[1, destination] = destination, source
    return routes


def _describe(
    x: Buffer, table: Buffer | None, collective: CollectiveParams, row_bytes: int, by_gin: bool
) -> Launch:
    pattern, ranks = collective.pattern, collective.team.size
    y, packets = Buffer(collective.result_shape(x.shape), x.dtype), packets_of(x, pattern)
    lanes, piece = _native.link_layout(ranks)
    links = (ranks - 1) * min(lanes, ceil_div(packets * PACKET_BYTES, piece or 1))
    if pattern == Pattern.PERMUTE:  # A rank's few links may be any of them.
        links = MOST_BLOCKS
    tuning = collective.tuning
    blocks = min(links, MOST_BLOCKS, tuning.max_blocks, tuning.multiprocessors)
    exchange = np.array((packets, row_bytes, _SIZED if row_bytes else _KINDS[pattern]), _EXCHANGE)
    destinations = _routes(collective)[0].tolist() if pattern == Pattern.PERMUTE else []
    return Builtin(
        method=f"by GIN, in pieces of up to {piece} bytes" if by_gin else "by NCCL's host API",
        args=[collective.team._with(Links()), x, table, y, exchange],
        outputs=y,
        grid=blocks,
        block=THREADS,
        # In pairs, the blocks take no multiprocessor that a GEMM's cluster of two would miss.
        cluster=2 if collective.is_overlapped and blocks % 2 == 0 else 1,
        constants={"THREADS": THREADS},
        host_call=(int(pattern), packets * PACKET_BYTES, NCCL_TYPES["uint8"], 0, 0, *destinations),
        only_host=not by_gin,
        part_of=collective.part_of,
    )


@kernel(KERNELS / "collectives/network_copy.cu", name="jax_ext_network_copy")
def _by_gin(x: Buffer, *table: Buffer, collective: CollectiveParams, row_bytes: int = 0) -> Launch:
    return _describe(x, next(iter(table), None), collective, row_bytes, by_gin=True)


@kernel(KERNELS / "collectives/nccl_copy.cu", name="jax_ext_nccl_copy")
def _by_nccl(x: Buffer, *table: Buffer, collective: CollectiveParams, row_bytes: int = 0) -> Launch:
    return _describe(x, next(iter(table), None), collective, row_bytes, by_gin=False)
