"""Chooses a collective's algorithm from the bytes that each would send over a rank's link."""

from typing import NamedTuple

from jax_ext import _native
from jax_ext._ops.collectives.reference import Pattern
from jax_ext._ops.collectives.tuning import Tuning

PACKET_BYTES = 16
THREADS = 512
# In packets: what a thread's registers hold, and what spreads a small message over blocks.
_LOADS_PER_THREAD, _PUSHED_PER_THREAD, _PUSHED_PER_BLOCK = 16, 8, 256


class Algorithm(NamedTuple):
    pushes: bool
    shares_result: bool  # An all-reduce in two steps: reduce-scatter, then all-gather.
    packets: int  # In what one rank sends to one other.
    blocks: int
    threads: tuple[int, int]
    items: int  # The packets of a chunk that a thread takes at once.

    @property
    def in_words(self) -> str:
        return ("push" if self.pushes else "direct") + " in two shots" * self.shares_result


def choose_algorithm(
    pattern: Pattern, ranks: int, packets: int, tuning: Tuning, most_blocks: int
) -> Algorithm:
    """`packets` counts one rank's chunk, or for an all-reduce the whole array."""
    lanes = 1 if pattern == Pattern.PERMUTE else ranks
    link_bytes = max(lanes - 1, 1) * packets * PACKET_BYTES
    most_blocks = min(most_blocks, tuning.max_blocks)
    shares_result = pattern == Pattern.ALL_REDUCE
    if shares_result:
        share = -(-packets // ranks)
        one_shot_bytes, link_bytes = link_bytes, 2 * (ranks - 1) * share * PACKET_BYTES
        if one_shot_bytes <= min(link_bytes + tuning.one_shot_bytes, tuning.push_bytes) and (
            one_shot := _push(False, lanes, packets, most_blocks)
        ):
            return one_shot
        packets = share
    if link_bytes <= tuning.push_bytes and (
        push := _push(shares_result, lanes, packets, most_blocks)
    ):
        return push
    loads = 1 if pattern == Pattern.ALL_GATHER else lanes
    blocks = min(-(-packets // THREADS), most_blocks)
    return Algorithm(
        False, shares_result, packets, blocks, (THREADS, 1), _LOADS_PER_THREAD // max(loads, 2)
    )


def _push(shares_result: bool, lanes: int, packets: int, most_blocks: int) -> Algorithm | None:
    blocks = min(
        -(-packets * lanes // _PUSHED_PER_BLOCK), packets, most_blocks, _native.MAILBOX_BLOCKS
    )
    block_packets = -(-packets // blocks)
    # A row of threads takes whole 128-byte lines.
    return push_in_blocks(shares_result, lanes, packets, block_packets, 8)


def push_in_blocks(
    shares_result: bool, lanes: int, packets: int, block_packets: int, row_multiple: int
) -> Algorithm | None:
    """None if the packets fit neither the mailboxes nor the threads' registers."""
    row = min(-(-block_packets // row_multiple), THREADS // lanes // row_multiple) * row_multiple
    items = -(-block_packets // row)
    if items > _PUSHED_PER_THREAD or block_packets * (1 + shares_result) > _native.INBOX_PACKETS:
        return None
    return Algorithm(
        True, shares_result, packets, -(-packets // block_packets), (row, lanes), items
    )
