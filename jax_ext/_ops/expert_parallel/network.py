"""Sends each rank of a rail the rows that it wants: ffi/kernels/expert_parallel/network_rows.cu."""

from collections.abc import Sequence

import jax

from jax_ext import _native
from jax_ext._base.numerics import ceil_div
from jax_ext._compiler.headers import KERNELS
from jax_ext._dispatch import topology
from jax_ext._dispatch.gin import Links
from jax_ext._dispatch.primitives import Results
from jax_ext._gemm.launch import with_aligned_rows
from jax_ext._kernel.buffer import Buffer
from jax_ext._kernel.decorator import kernel
from jax_ext._kernel.launch import Builtin, Launch
from jax_ext._ops.collectives.algorithm import PACKET_BYTES, THREADS
from jax_ext._ops.collectives.launch import NCCL_TYPES
from jax_ext._ops.collectives.network import MOST_BLOCKS
from jax_ext._ops.collectives.peers import Peers
from jax_ext._ops.collectives.reference import Pattern

_MOST_PIECE_TOKENS = 32  # The bits of a mask.


def trade(
    arrays: Results, wanted: jax.Array, rail: Peers, blocks: int, marks: bool = False
) -> Results:
    """Each result has a row for each rank and token, as `wanted` has.

    An array has that shape too, or only the tokens if all ranks get the same. A row that was not
    wanted is undefined. With `marks` it must be zero in the first array, and is so in its result.
    """
    padded = [*map(with_aligned_rows, arrays)]
    if topology.why_no_windows() or not _piece_tokens(padded, rail):
        return [rail.run(_pattern(x), x) for x in arrays]
    found = _trade(padded, wanted, rail=rail, blocks=blocks or rail.blocks, marks=marks)
    return [y[..., : x.shape[-1]] for x, y in zip(arrays, found, strict=True)]


def _pattern(x: jax.Array | Buffer) -> Pattern:
    return Pattern.ALL_GATHER if x.ndim == 2 else Pattern.ALL_TO_ALL


def _row_packets(x: jax.Array | Buffer) -> int:
    return x.shape[-1] * x.dtype.itemsize // PACKET_BYTES


def _piece_tokens(arrays: Sequence[jax.Array | Buffer], rail: Peers) -> int:
    room = _native.link_layout(rail.team.size)[1] // PACKET_BYTES - 1
    return min(room // sum(map(_row_packets, arrays)), _MOST_PIECE_TOKENS)


@kernel(KERNELS / "expert_parallel/network_rows.cu", name="jax_ext_network_rows")
def _trade(
    arrays: Sequence[Buffer], wanted: Buffer, *, rail: Peers, blocks: int, marks: bool
) -> Launch:
    (ranks, tokens), piece_tokens = wanted.shape, _piece_tokens(arrays, rail)
    results = [Buffer((ranks, *x.shape[-2:]), x.dtype) for x in arrays]
    each = [
        (x, y, tokens * _row_packets(x) * (x.ndim == 3), _row_packets(x))
        for x, y in zip(arrays, results, strict=True)
    ]
    lanes = min(_native.link_layout(ranks)[0], ceil_div(tokens, piece_tokens))
    # Without GIN, NCCL sends every row.
    by_nccl = [
        (int(_pattern(y)), y.nbytes // (ranks if y.ndim == 3 else 1), NCCL_TYPES["uint8"], 0, 0)
        for y in arrays
    ]
    return Builtin(
        method=f"by GIN, in pieces of up to {piece_tokens} tokens",
        args=[
            rail.team._with(Links()),
            wanted,
            (each, tokens, piece_tokens, sum(map(_row_packets, arrays))),
        ],
        outputs=results,
        grid=min((ranks - 1) * lanes, MOST_BLOCKS, blocks),
        block=THREADS,
        constants={"THREADS": THREADS, "ARRAYS": len(arrays), "MARKS": marks},
        host_call=sum(by_nccl, ()),
        part_of=rail.part_of,
    )
