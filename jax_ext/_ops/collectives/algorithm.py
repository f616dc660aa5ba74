"""Chooses a collective's algorithm from the bytes that each would send over a rank's link."""

from collections.abc import Sequence
from typing import NamedTuple

from jax_ext import _native
from jax_ext._base.numerics import ceil_div
from jax_ext._ops.collectives.reference import Pattern
from jax_ext._ops.collectives.tuning import Tuning

PACKET_BYTES = 16
THREADS = 512
# In packets: what a thread's registers hold, and what spreads a small message over blocks.
_LOADS_PER_THREAD, _PUSHED_PER_THREAD, _PUSHED_PER_BLOCK = 16, 8, 256
_ROW_MULTIPLE = 8  # A row of threads takes whole 128-byte lines.


class Algorithm(NamedTuple):
    pushes: bool
    shares_result: bool  # An all-reduce in two steps: reduce-scatter, then all-gather.
    piece: int  # The packets of a chunk that a block pushes at once.
    blocks: int
    threads: tuple[int, int]
    items: int  # The packets of a chunk that a thread takes at once.

    @property
    def in_words(self) -> str:
        return ("push" if self.pushes else "direct") + " in two shots" * self.shares_result


def link_bytes(pattern: Pattern, ranks: int, packets: int) -> int:
    """The least that a rank sends. `packets` counts its chunk, or an all-reduce's whole array."""
    if pattern == Pattern.ALL_REDUCE:
        packets = 2 * ceil_div(packets, ranks)
    return (1 if pattern == Pattern.PERMUTE else ranks - 1) * packets * PACKET_BYTES


def choose_algorithm(
    pattern: Pattern, ranks: int, packets: int, tuning: Tuning, most_blocks: int
) -> Algorithm:
    """For one array. `packets` is as for `link_bytes`."""
    lanes = 1 if pattern == Pattern.PERMUTE else ranks
    most_blocks = min(most_blocks, tuning.max_blocks)
    shares_result = pattern == Pattern.ALL_REDUCE
    if _takes_one_shot(pattern, ranks, packets, tuning) and (
        one_shot := _push(False, lanes, packets, most_blocks)
    ):
        return one_shot
    chunk = ceil_div(packets, ranks) if shares_result else packets
    if link_bytes(pattern, ranks, packets) <= tuning.push_bytes and (
        push := _push(shares_result, lanes, chunk, most_blocks)
    ):
        return push
    loads = 1 if pattern == Pattern.ALL_GATHER else lanes
    blocks = min(ceil_div(chunk, THREADS), most_blocks)
    return Algorithm(
        False, shares_result, 0, blocks, (THREADS, 1), _LOADS_PER_THREAD // max(loads, 2)
    )


def push_in_rounds(
    pattern: Pattern, ranks: int, packets: Sequence[int], tuning: Tuning, most_blocks: int
) -> Algorithm:
    """For several arrays, however many times they fill the mailboxes."""
    lanes = 1 if pattern == Pattern.PERMUTE else ranks
    shares_result = pattern == Pattern.ALL_REDUCE
    shares_result &= not _takes_one_shot(pattern, ranks, sum(packets), tuning)
    chunks = [ceil_div(x, ranks) if shares_result else x for x in packets]
    most_blocks = min(most_blocks, tuning.max_blocks, _native.MAILBOX_BLOCKS)
    # A round costs its trips, however little it carries.
    piece = min(
        max(chunks), max(ceil_div(2 * sum(chunks), most_blocks), _PUSHED_PER_BLOCK // lanes)
    )
    while not (push := push_in_blocks(shares_result, lanes, piece, piece, _ROW_MULTIPLE)):
        piece = ceil_div(piece, 2)
    return push._replace(blocks=min(sum(ceil_div(x, piece) for x in chunks), most_blocks))


def _takes_one_shot(pattern: Pattern, ranks: int, packets: int, tuning: Tuning) -> bool:
    most = min(link_bytes(pattern, ranks, packets) + tuning.one_shot_bytes, tuning.push_bytes)
    return pattern == Pattern.ALL_REDUCE and (ranks - 1) * packets * PACKET_BYTES <= most


def _push(shares_result: bool, lanes: int, packets: int, most_blocks: int) -> Algorithm | None:
    blocks = min(
        ceil_div(packets * lanes, _PUSHED_PER_BLOCK), packets, most_blocks, _native.MAILBOX_BLOCKS
    )
    return push_in_blocks(shares_result, lanes, packets, ceil_div(packets, blocks), _ROW_MULTIPLE)


def push_in_blocks(
    shares_result: bool, lanes: int, packets: int, piece: int, row_multiple: int
) -> Algorithm | None:
    """None if a piece fits neither the mailboxes nor the threads' registers."""
    row = min(ceil_div(piece, row_multiple), THREADS // lanes // row_multiple) * row_multiple
    items = ceil_div(piece, row)
    if items > _PUSHED_PER_THREAD or piece * (1 + shares_result) > _native.INBOX_PACKETS:
        return None
    return Algorithm(True, shares_result, piece, ceil_div(packets, piece), (row, lanes), items)
