"""Launches ffi/kernels/psum_rms_norm."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_ext._base.numerics import FLOATS, ceil_div
from jax_ext._compiler.headers import KERNELS
from jax_ext._dispatch.primitives import Results
from jax_ext._gemm.launch import aligned
from jax_ext._kernel.buffer import Buffer
from jax_ext._kernel.decorator import kernel
from jax_ext._kernel.launch import Builtin, Launch
from jax_ext._kernel.shared import Shared
from jax_ext._ops.collectives.algorithm import (
    PACKET_BYTES,
    THREADS,
    Algorithm,
    choose_algorithm,
    push_in_blocks,
)
from jax_ext._ops.collectives.launch import exchange_constants, reduction_constants
from jax_ext._ops.collectives.peers import Peers
from jax_ext._ops.collectives.reference import Pattern

_STRIPE = 32  # Packets, one for each lane of a warp.
_HELD_BYTES = 128  # Of the residual, by one thread.
_PROBLEM = np.dtype([("rows", np.int32), ("inverse_width", np.float32), ("eps", np.float32)])


class RowSplit(NamedTuple):
    """How the threads of a `RowNorm` in rms_norm.cuh divide the rows."""

    rows: int
    row_warps: int
    items: int  # Packets a thread.


def row_split(rows: int, row_packets: int, parts: int, warps: int) -> RowSplit:
    stripes = ceil_div(row_packets, _STRIPE * parts)
    row_warps = min(warps // rows, stripes)
    return RowSplit(rows, row_warps, ceil_div(stripes, row_warps))


class NormSchedule(NamedTuple):
    schedule: Algorithm
    batch: RowSplit
    parts: int = 1  # The blocks of a cluster that share one row.
    other_batch: RowSplit = RowSplit(1, 1, 1)  # For rows that another rank adds.


def _most_items(x: Any, residual: Any) -> int:
    return _HELD_BYTES * x.dtype.itemsize // (PACKET_BYTES * residual.dtype.itemsize)


def why_unsupported(x: Any, residual: Any, weight: Any, **_: object) -> str | None:
    for array in (x, residual, weight):
        if array.dtype.name not in FLOATS:
            return f"the kernel takes {', '.join(FLOATS)}, not {array.dtype}"
    if weight.size > (most := THREADS * _HELD_BYTES // residual.dtype.itemsize):
        return f"the kernel takes rows of up to {most} {residual.dtype}, not {weight.size}"
    if x.size // weight.size > 2**30:
        return f"the kernel takes up to 2**30 rows, not {x.size // weight.size}"
    return None


def choose_schedule(rows: int, row_packets: int, most_items: int, peers: Peers) -> NormSchedule:
    """Follows the all-reduce's choice, as far as blocks of whole rows allow."""
    ranks, tuning = peers.team.size, peers.tuning
    plain = choose_algorithm(Pattern.ALL_REDUCE, ranks, rows * row_packets, tuning, peers.blocks)
    pushed = plain.pushes and _pushed(rows, row_packets, most_items, ranks, plain)
    return pushed or _direct(rows, row_packets, most_items, ranks, peers.blocks)


def _pushed(
    rows: int, row_packets: int, most_items: int, ranks: int, plain: Algorithm
) -> NormSchedule | None:
    stripes, at_once = ceil_div(row_packets, _STRIPE), ceil_div(rows, plain.blocks)
    parts = max(p for p in (1, 2, 4, 8) if p == 1 or p <= min(plain.blocks // rows, stripes))
    packets = at_once * row_packets if parts == 1 else ceil_div(stripes, parts) * _STRIPE
    portion = ceil_div(packets, ranks) if plain.shares_result else packets
    blocks = ceil_div(rows, at_once) * parts
    push = push_in_blocks(plain.shares_result, ranks, blocks * portion, portion, _STRIPE)
    if not push or (warps := push.threads[0] * ranks // _STRIPE) < at_once:
        return None
    batch = row_split(at_once, row_packets, parts, warps)
    return NormSchedule(push, batch, parts) if batch.items <= most_items else None


def _direct(
    rows: int, row_packets: int, most_items: int, ranks: int, most_blocks: int
) -> NormSchedule:
    block_rows, warps = ceil_div(rows, most_blocks), THREADS // _STRIPE

    def largest(rows: int, most_items: int) -> RowSplit:
        batches = [row_split(n, row_packets, 1, warps) for n in range(1, min(rows, warps) + 1)]
        return max(batch for batch in batches if batch.items <= most_items or batch.rows == 1)

    # Between two ranks, one shot sends no more than two.
    shares_result = ranks > 2
    added_here = ceil_div(block_rows, ranks) if shares_result else block_rows
    return NormSchedule(
        Algorithm(False, shares_result, 0, ceil_div(rows, block_rows), (THREADS, 1), 0),
        largest(added_here, most_items // ranks),
        other_batch=largest(max(block_rows - block_rows // ranks, 1), most_items // 2),
    )


def with_kernel(
    x: jax.Array, residual: jax.Array, weight: jax.Array, *, peers: Peers, eps: float
) -> Results:
    width = weight.size
    padding = [(0, 0), (0, aligned(width, x.dtype) - width)]
    arrays = [jnp.pad(a.reshape(-1, width), padding) for a in (x, residual, weight)]
    rows, row_packets = len(arrays[0]), arrays[0].shape[1] * x.dtype.itemsize // PACKET_BYTES
    choice = choose_schedule(rows, row_packets, _most_items(x, residual), peers)
    results = _kernel("push" if choice.schedule.pushes else "direct")(
        *arrays, peers=peers, choice=choice, width=width, eps=eps
    )
    return [y[:, :width].reshape(x.shape) for y in results[:2]]


@functools.cache
def _kernel(file: str) -> Callable[..., Results]:
    return kernel(KERNELS / f"psum_rms_norm/{file}.cu", name="jax_ext_psum_rms_norm")(_describe)


def norm_problem(rows: int, width: int, eps: float) -> np.ndarray:
    return np.array((rows, 1 / width, eps), _PROBLEM)


def norm_constants(
    x: Buffer, residual: Buffer, weight: Buffer, batch: RowSplit, parts: int
) -> dict[str, object]:
    return {
        "T": x.dtype,
        "Residual": residual.dtype,
        "Weight": weight.dtype,
        "ROW_PACKETS": x.nbytes // x.shape[0] // PACKET_BYTES,
        "ROWS": batch.rows,
        "ROW_WARPS": batch.row_warps,
        "PARTS": parts,
    }


def _describe(
    x: Buffer,
    residual: Buffer,
    weight: Buffer,
    *,
    peers: Peers,
    choice: NormSchedule,
    width: int,
    eps: float,
) -> Launch:
    chosen, results = choice.schedule, [Buffer(x.shape, like.dtype) for like in (x, residual)]
    terms = x if chosen.pushes else Shared(x)
    # What push.cu receives, and with two shots what it adds.
    portions = peers.team.size * (1 + chosen.shares_result)
    shared_memory = portions * chosen.piece * PACKET_BYTES
    return Builtin(
        method=chosen.in_words,
        args=[peers.team, terms, residual, weight, *results, norm_problem(x.shape[0], width, eps)],
        outputs=[*results, *[x] * (chosen.shares_result and not chosen.pushes)],
        grid=chosen.blocks,
        block=chosen.threads,
        cluster=choice.parts,
        shared_memory=shared_memory,
        constants={
            **reduction_constants(peers.team, x.dtype),
            **exchange_constants(
                chosen, Pattern.ALL_REDUCE if chosen.shares_result else Pattern.ALL_GATHER
            ),
            **norm_constants(x, residual, weight, choice.batch, choice.parts),
            "OTHER_ROWS": choice.other_batch.rows,
            "OTHER_ROW_WARPS": choice.other_batch.row_warps,
            "SHARED_BYTES": shared_memory,
        },
        starts_early=True,
    )
