"""Launches ffi/kernels/fused/push_norm.cu and direct_norm.cu."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_ext._buffer import Buffer
from jax_ext._collective import Shared
from jax_ext._compiler.headers import KERNELS
from jax_ext._kernel import kernel
from jax_ext._launch import BuiltinCollective, Launch
from jax_ext._ops.collectives.kernels import exchange_constants, reduction_constants
from jax_ext._ops.collectives.tuning import (
    PACKET_BYTES,
    THREADS,
    Pattern,
    Schedule,
    push_in_blocks,
    schedule,
)
from jax_ext._ops.fused.rules import Peers, Results
from jax_ext._ops.products.operands import aligned, ceil_div

_FLOATS = ("bfloat16", "float16", "float32")
_SEGMENT = 32  # Packets, one for each lane of a warp.
_HELD_BYTES = 128  # Of the residual, by one thread.
_PROBLEM = np.dtype([("rows", np.int32), ("inverse_width", np.float32), ("eps", np.float32)])


class RowLayout(NamedTuple):
    """How the threads of rms_norm.cuh divide the rows. Its constants have these names."""

    row_packets: int
    rows: int  # That a block takes at once.
    parts: int  # The blocks of a cluster that share one row.
    row_warps: int
    row_items: int

    @property
    def constants(self) -> dict[str, object]:
        return {name.upper(): value for name, value in self._asdict().items()}


def row_layout(row_packets: int, rows: int, parts: int, warps: int) -> RowLayout:
    segments = ceil_div(row_packets, _SEGMENT * parts)
    row_warps = min(warps // rows, segments)
    return RowLayout(row_packets, rows, parts, row_warps, ceil_div(segments, row_warps))


def _most_items(x: Any, residual: Any) -> int:
    return _HELD_BYTES * x.dtype.itemsize // (PACKET_BYTES * residual.dtype.itemsize)


def why_unsupported(x: Any, residual: Any, weight: Any, *, eps: float) -> str | None:
    for array in (x, residual, weight):
        if array.dtype.name not in _FLOATS:
            return f"the kernel takes {', '.join(_FLOATS)}, not {array.dtype}"
    if weight.size > (most := THREADS * _HELD_BYTES // residual.dtype.itemsize):
        return f"the kernel takes rows of up to {most} {residual.dtype}, not {weight.size}"
    if x.size // weight.size > 2**30:
        return f"the kernel takes up to 2**30 rows, not {x.size // weight.size}"
    return None


def choose(
    rows: int, row_packets: int, most_items: int, peers: Peers
) -> tuple[Schedule, RowLayout]:
    """Follows the all-reduce's choice, as far as blocks of whole rows allow."""
    ranks, tuning = peers.team.size, peers.tuning
    plain = schedule(Pattern.ALL_REDUCE, ranks, rows * row_packets, tuning, peers.blocks)
    if plain.pushes and (pushed := _pushed(rows, row_packets, most_items, ranks, plain)):
        return pushed

    # Between two ranks, one shot sends no more than two. A thread then holds both ranks' terms.
    shares_result = ranks > 2
    most_items //= 1 if shares_result else 2
    block_rows, warps = ceil_div(rows, peers.blocks), THREADS // _SEGMENT
    at_once = min(block_rows, warps)
    while at_once > 1 and row_layout(row_packets, at_once, 1, warps).row_items > most_items:
        at_once -= 1
    direct = Schedule(
        False, shares_result, 0, ceil_div(rows, block_rows), (THREADS, 1), max(16 // ranks, 1)
    )
    return direct, row_layout(row_packets, at_once, 1, warps)


def _pushed(
    rows: int, row_packets: int, most_items: int, ranks: int, plain: Schedule
) -> tuple[Schedule, RowLayout] | None:
    segments, at_once = ceil_div(row_packets, _SEGMENT), ceil_div(rows, plain.blocks)
    parts = max(p for p in (1, 2, 4, 8) if p == 1 or p <= min(plain.blocks // rows, segments))
    packets = at_once * row_packets if parts == 1 else ceil_div(segments, parts) * _SEGMENT
    portion = ceil_div(packets, ranks) if plain.shares_result else packets
    blocks = ceil_div(rows, at_once) * parts
    push = push_in_blocks(plain.shares_result, ranks, blocks * portion, portion, _SEGMENT)
    if not push or (warps := push.threads[0] * ranks // _SEGMENT) < at_once:
        return None
    layout = row_layout(row_packets, at_once, parts, warps)
    return (push, layout) if layout.row_items <= most_items else None


def run(
    x: jax.Array, residual: jax.Array, weight: jax.Array, *, peers: Peers, eps: float
) -> Results:
    width = weight.size
    padding = [(0, 0), (0, aligned(width, x.dtype) - width)]
    arrays = [jnp.pad(a.reshape(-1, width), padding) for a in (x, residual, weight)]
    rows, row_packets = len(arrays[0]), arrays[0].shape[1] * x.dtype.itemsize // PACKET_BYTES
    chosen, layout = choose(rows, row_packets, _most_items(x, residual), peers)
    results = _kernel("push_norm" if chosen.pushes else "direct_norm")(
        *arrays, peers=peers, chosen=chosen, layout=layout, width=width, eps=eps
    )
    return [y[:, :width].reshape(x.shape) for y in results[:2]]


@functools.cache
def _kernel(file: str) -> Callable[..., Results]:
    return kernel(KERNELS / "fused" / f"{file}.cu", name="jax_ext_psum_rms_norm")(_describe)


def norm_problem(rows: int, width: int, eps: float) -> np.ndarray:
    return np.array((rows, 1 / width, eps), _PROBLEM)


def _describe(
    x: Buffer,
    residual: Buffer,
    weight: Buffer,
    *,
    peers: Peers,
    chosen: Schedule,
    layout: RowLayout,
    width: int,
    eps: float,
) -> Launch:
    results = [Buffer(x.shape, like.dtype) for like in (x, residual)]
    ranks, terms = peers.team.size, x if chosen.pushes else Shared(x)
    # The `Storage` of push_norm.cu.
    portions = ranks + (ranks if chosen.shares_result else 1)
    shared_memory = portions * chosen.packets // chosen.blocks * PACKET_BYTES
    return BuiltinCollective(
        args=[peers.team, terms, residual, weight, *results, norm_problem(x.shape[0], width, eps)],
        outputs=[*results, *[x] * (chosen.shares_result and not chosen.pushes)],
        grid=chosen.blocks,
        block=chosen.threads,
        cluster=layout.parts,
        shared_memory=shared_memory,
        constants={
            **reduction_constants(peers.team, x.dtype),
            **exchange_constants(chosen, Pattern.ALL_REDUCE),
            **layout.constants,
            "Residual": residual.dtype,
            "Weight": weight.dtype,
            "SHARED_BYTES": shared_memory,
        },
        starts_early=chosen.pushes,
    )
