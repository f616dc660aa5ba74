"""Launches ffi/kernels/ragged_all_to_all."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_ext._base.numerics import FLOATS, ceil_div
from jax_ext._compiler.headers import KERNELS
from jax_ext._dispatch.primitives import Results
from jax_ext._kernel.buffer import Buffer
from jax_ext._kernel.decorator import kernel
from jax_ext._kernel.launch import Builtin, Launch, int_struct
from jax_ext._kernel.shared import Shared
from jax_ext._ops.collectives.algorithm import PACKET_BYTES, THREADS
from jax_ext._ops.collectives.peers import Peers

_MOST_SLICES = 1 << 16  # Each is compared with every other.


def _row_bytes(x: Any) -> int:
    return Buffer(x.shape[1:], x.dtype).nbytes


def why_no_send(operand: Any, *others: Any, **_: object) -> str | None:
    if others[-1].size > _MOST_SLICES:
        return f"the kernel takes up to {_MOST_SLICES} slices a rank, not {others[-1].size}"
    if Buffer((8, *operand.shape[1:]), operand.dtype).nbytes % 8 or _row_bytes(operand) >= 2**31:
        return f"the kernel takes rows of whole bytes, below 2 GiB, not {operand.str_short()}"
    return None


def why_no_fetch(source: Any, *slices: Any, **_: object) -> str | None:
    if source.dtype.name not in FLOATS:
        return f"the kernel adds {', '.join(FLOATS)}, not {source.dtype}"
    return why_no_send(source, *slices)


def send(operand: jax.Array, output: jax.Array, *slices: jax.Array, peers: Peers) -> Results:
    return [_send(operand, output, jnp.stack(slices), peers=peers)]


def fetch(source: jax.Array, *slices: jax.Array, peers: Peers, rows: int) -> Results:
    return [_fetch(source, jnp.stack(slices), peers=peers, rows=rows)]


@kernel(KERNELS / "ragged_all_to_all/send.cu", name="jax_ext_ragged_all_to_all")
def _send(operand: Buffer, output: Buffer, slices: Buffer, *, peers: Peers) -> Launch:
    return _launch([operand, Shared(output)], operand, output, slices, peers, output)


@kernel(KERNELS / "ragged_all_to_all/fetch.cu", name="jax_ext_ragged_all_to_all_transpose")
def _fetch(source: Buffer, slices: Buffer, *, peers: Peers, rows: int) -> Launch:
    result = Buffer((rows, *source.shape[1:]), source.dtype)
    return _launch([Shared(source), result], result, source, slices, peers, result, T=source.dtype)


def _launch(
    arrays: Sequence[object],
    here: Buffer,
    there: Buffer,
    slices: Buffer,
    peers: Peers,
    result: Buffer,
    **constants: object,
) -> Launch:
    unit = math.gcd(_row_bytes(here), PACKET_BYTES)
    problem = int_struct(
        slices=slices.shape[1],
        rows_here=here.shape[0],
        rows_there=there.shape[0],
        row_units=_row_bytes(here) // unit,
    )
    return Builtin(
        method=f"direct, in units of {unit} bytes",
        args=[peers.team, *arrays, Shared(slices), problem],
        outputs=result,
        grid=min(ceil_div(max(here.nbytes, there.nbytes), THREADS * unit), peers.blocks),
        block=THREADS,
        constants={
            **constants,
            "RANKS": peers.team.size,
            "THREADS": THREADS,
            "UNIT_BYTES": unit,
            "Word": np.dtype(f"u{min(unit, 4)}"),
        },
    )
