"""Launches the kernels of ffi/kernels/expert_parallel that keep within a host."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_ext._base.numerics import ceil_div
from jax_ext._compiler.headers import KERNELS
from jax_ext._dispatch.primitives import Results
from jax_ext._gemm.launch import padded_to, with_aligned_rows
from jax_ext._kernel.buffer import Buffer
from jax_ext._kernel.decorator import kernel
from jax_ext._kernel.launch import Builtin, Launch
from jax_ext._kernel.shared import Shared
from jax_ext._ops.collectives.algorithm import PACKET_BYTES, THREADS
from jax_ext._ops.collectives.peers import Peers
from jax_ext._ops.expert_parallel.routes import Routes, Transfer
from jax_ext._ops.fp8.formats import BLOCK, E4M3

_FOLDER = KERNELS / "expert_parallel"
_MOST_RECEIVED_BYTES, _MOST_CHOICES, _MOST_BLOCK_TOKENS = 32 << 20, 32, 2048


def why_unsupported(x: Any, by_token: Any, *_: Any, **__: object) -> str | None:
    if (count := by_token.shape[0] * ceil_div(x.shape[1], BLOCK) * BLOCK) >= 2**33:
        return f"the kernel takes fewer than 2**33 values of a rank's tokens, not {count}"
    return None


def takes_one_launch(tokens: int, peers: Peers, how: Transfer) -> bool:
    """Whether a dispatch's kernel finds the routes itself."""
    return (
        how.capacity is None
        and tokens <= _MOST_BLOCK_TOKENS * _blocks(peers, how)
        and how.choices <= _MOST_CHOICES
        and _received_bytes(peers.team.size * tokens, how) <= _MOST_RECEIVED_BYTES
    )


def _pushes(tokens: int, x: Any, peers: Peers, how: Transfer) -> bool:
    """Whether the rows go in one trip, through the team's receive buffers."""
    return (
        takes_one_launch(tokens, peers, how)
        and tokens <= peers.tuning.push_tokens
        and _received_bytes(peers.team.size * tokens, how, x) <= _MOST_RECEIVED_BYTES
    )


def _received_bytes(rows: int, how: Transfer, pushed: Any = None) -> int:
    """A dispatch and its combine share their buffers, and so do calls of similar sizes."""
    row_bytes = 8 * how.choices
    if pushed is not None:
        row_bytes += ceil_div(pushed.shape[1], BLOCK) * BLOCK * pushed.dtype.itemsize
    return max(1 << 20, 1 << (rows * row_bytes - 1).bit_length())


def _blocks(peers: Peers, how: Transfer) -> int:
    return how.blocks or peers.blocks


def _in_units(x: jax.Array, how: Transfer) -> jax.Array:
    return padded_to(x, BLOCK) if how.fp8 else with_aligned_rows(x)


def _trimmed(payload: Results, x: jax.Array) -> Results:
    return [payload[0][:, : x.shape[1]], *payload[1:]]


def send(x: jax.Array, *routes: jax.Array, peers: Peers, how: Transfer) -> Results:
    return _trimmed(_direct_send(_in_units(x, how), *routes, peers=peers, how=how), x)


def dispatch(
    x: jax.Array, *choices: jax.Array, peers: Peers, how: Transfer
) -> tuple[Results, Routes]:
    payload, routes = _dispatch(_in_units(x, how), *choices, peers=peers, how=how)
    return _trimmed(payload, x), Routes._make([*routes, jnp.zeros_like(x, bool, ())])


def fetch(y: jax.Array, places: jax.Array, sources: jax.Array, **static: Any) -> Results:
    if _pushes(len(places), y, **static):
        return _trimmed([_push_combine(with_aligned_rows(y), places, sources, **static)], y)
    return _trimmed([_direct_combine(with_aligned_rows(y), places, **static)], y)


def _payload(x: Buffer, rows: int, how: Transfer) -> list[Buffer]:
    if not how.fp8:
        return [Buffer((rows, x.shape[1]), x.dtype)]
    return [Buffer((rows, x.shape[1]), E4M3), Buffer((rows, x.shape[1] // BLOCK), np.float32)]


def _launch(
    x: Buffer,
    tokens: int,
    args: Sequence[object],
    outputs: object,
    peers: Peers,
    how: Transfer,
    receive_bytes: int = 0,
    **constants: object,
) -> Launch:
    ranks, blocks = peers.team.size, _blocks(peers, how)
    if receive_bytes:
        blocks = ceil_div(tokens, ceil_div(tokens, blocks))
    else:
        blocks = min(blocks, ceil_div(tokens * x.nbytes // x.shape[0], THREADS * PACKET_BYTES))
    return Builtin(
        method="pushed in one trip" if constants.get("PUSHES") else "direct",
        args=[peers.team, *args],
        outputs=outputs,
        grid=blocks,
        block=THREADS,
        # In pairs, the blocks take no multiprocessor that a GEMM's cluster of two would miss.
        cluster=2 if how.blocks and blocks % 2 == 0 else 1,
        constants=constants
        | {"T": x.dtype, "COLUMNS": x.shape[1], "RANKS": ranks, "THREADS": THREADS},
        receive_bytes=receive_bytes,
    )


def _of_dispatch(how: Transfer) -> dict[str, Any]:
    return {
        "QUANTIZES": bool(how.fp8),
        "POWER_OF_TWO": how.fp8 == "power_of_two",
        "ZERO_FILLS": how.zero_fill,
    }


@kernel(_FOLDER / "direct_send.cu", name="jax_ext_dispatch")
def _direct_send(
    x: Buffer, places: Buffer, sources: Buffer, *, peers: Peers, how: Transfer
) -> Launch:
    tokens, payload = x.shape[0], _payload(x, sources.size, how)
    args = [x, places, sources, tokens, sources.size, *map(Shared, payload)]
    return _launch(x, tokens, args, payload, peers, how, **_of_dispatch(how))


@kernel(_FOLDER / "dispatch.cu", name="jax_ext_dispatch")
def _dispatch(x: Buffer, ids: Buffer, weights: Buffer, *, peers: Peers, how: Transfer) -> Launch:
    (tokens, k), ranks = ids.shape, peers.team.size
    payload, pushes = _payload(x, ranks * tokens, how), _pushes(tokens, x, peers, how)
    size = _received_bytes(ranks * tokens, how, x if pushes else None)
    routes = [
        Buffer((ranks * tokens, k), np.int32),
        Buffer((ranks * tokens, k), np.float32),
        Buffer(ranks * tokens, np.int32),
        Buffer((tokens, ranks), np.int32),
    ]
    args = [x, (ids, weights, *routes), tokens, how.held, size]
    args += payload if pushes else map(Shared, payload)
    constants = _of_dispatch(how) | {"K": k, "PUSHES": pushes}
    return _launch(x, tokens, args, (payload, routes), peers, how, size, **constants)


@kernel(_FOLDER / "direct_combine.cu", name="jax_ext_combine")
def _direct_combine(y: Buffer, places: Buffer, *, peers: Peers, how: Transfer) -> Launch:
    tokens = places.shape[0]
    sums = Buffer((tokens, y.shape[1]), y.dtype)
    args = [Shared(y), places, tokens, y.shape[0], sums]
    return _launch(y, tokens, args, sums, peers, how, OPERATION=0)


@kernel(_FOLDER / "push_combine.cu", name="jax_ext_combine")
def _push_combine(
    y: Buffer, places: Buffer, sources: Buffer, *, peers: Peers, how: Transfer
) -> Launch:
    tokens, size = places.shape[0], _received_bytes(y.shape[0], how, y)
    sums = Buffer((tokens, y.shape[1]), y.dtype)
    args = [y, places, sources, tokens, size, sums]
    return _launch(y, tokens, args, sums, peers, how, size, OPERATION=0, PUSHES=True)
