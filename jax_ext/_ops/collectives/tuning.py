"""Chooses a collective's algorithm from the bytes that each would send over a rank's link."""

import dataclasses
import enum
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import jax

from jax_ext import _device, _native
from jax_ext._buffer import integer

PACKET_BYTES = 16
THREADS = 512
# In packets: what a thread's registers hold, and what spreads a small message over blocks.
_LOADS_PER_THREAD, _PUSHED_PER_THREAD, _PUSHED_PER_BLOCK = 16, 8, 256

# NVLink moves about this much in the 0.7 us that one trip over it takes.
_TRIP_BYTES = 256 << 10


@dataclasses.dataclass(frozen=True)
class Tuning:
    # A push saves four trips of the barriers and reads, at the price of a pass through a mailbox.
    push_bytes: int = 4 * _TRIP_BYTES
    # One shot saves one trip.
    one_shot_bytes: int = _TRIP_BYTES
    # They hold twice what the link carries during a round trip.
    max_blocks: int = 32
    max_multiprocessors: int | None = None
    symmetric: bool = False

    @property
    def multiprocessors(self) -> int:
        """What a kernel may occupy."""
        present = _device.multiprocessor_count()
        return min(present, self.max_multiprocessors or present)


_context = jax.make_user_context(Tuning())


def current() -> Tuning:
    return _context.value


@contextmanager
def collective_tuning(
    *,
    push_bytes: int | None = None,
    one_shot_bytes: int | None = None,
    max_blocks: int | None = None,
    max_multiprocessors: int | None = None,
    symmetric: bool | None = None,
) -> Iterator[None]:
    """Overrides how the built-in collectives that are traced inside it choose their algorithm.

    Results do not depend on it, but every rank must use the same values. None keeps a value.

    Args:
      push_bytes: A collective pushes through mailboxes if that sends at most this many bytes over
        a rank's link, and the message fits them. Otherwise it works on its peers' buffers directly.
      one_shot_bytes: A pushed all-reduce takes one trip, not two, if that sends at most this many
        more bytes.
      max_blocks: The most thread blocks for an operation without a matrix product.
      max_multiprocessors: The most that any of them occupies, `all_gather_matmul` and
        `matmul_psum_scatter` too. At first, the whole GPU.
      symmetric: The reductions' operands are arrays of `jax_ext.symmetric`, which spares large ones
        a copy. `psum` and its like then need theirs donated.
    """
    given = {
        "push_bytes": push_bytes,
        "one_shot_bytes": one_shot_bytes,
        "max_blocks": max_blocks,
        "max_multiprocessors": max_multiprocessors,
    }
    changes: dict[str, Any] = {
        name: integer(name, value) for name, value in given.items() if value is not None
    }
    for name, value in changes.items():
        if value < (least := int(name.startswith("max_"))):
            raise ValueError(f"{name} is {value}; use {least} or more")
    if not isinstance(symmetric, bool | None):
        raise TypeError(f"symmetric is {symmetric!r}; pass True, False or None")
    if symmetric is not None:
        changes["symmetric"] = symmetric
    with _context(dataclasses.replace(current(), **changes)):
        yield


class Pattern(enum.IntEnum):
    """The values are stored in programs."""

    ALL_REDUCE = 0
    REDUCE_SCATTER = 1
    ALL_GATHER = 2
    ALL_TO_ALL = 3
    PERMUTE = 4

    @property
    def reduces(self) -> bool:
        return self in (Pattern.ALL_REDUCE, Pattern.REDUCE_SCATTER)

    @property
    def scatters(self) -> bool:
        return self in (Pattern.REDUCE_SCATTER, Pattern.ALL_TO_ALL)

    @property
    def gathers(self) -> bool:
        return self in (Pattern.ALL_GATHER, Pattern.ALL_TO_ALL)


class Schedule(NamedTuple):
    pushes: bool
    shares_result: bool  # An all-reduce in two steps: reduce-scatter, then all-gather.
    packets: int  # In what one rank sends to one other.
    blocks: int
    threads: tuple[int, int]
    items: int  # The packets of a chunk that a thread takes at once.

    @property
    def in_words(self) -> str:
        return ("push" if self.pushes else "direct") + " in two shots" * self.shares_result


def schedule(
    pattern: Pattern, ranks: int, packets: int, tuning: Tuning, most_blocks: int
) -> Schedule:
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
    return Schedule(
        False, shares_result, packets, blocks, (THREADS, 1), _LOADS_PER_THREAD // max(loads, 2)
    )


def _push(shares_result: bool, lanes: int, packets: int, most_blocks: int) -> Schedule | None:
    blocks = min(
        -(-packets * lanes // _PUSHED_PER_BLOCK), packets, most_blocks, _native.MAILBOX_BLOCKS
    )
    block_packets = -(-packets // blocks)
    # A row of threads takes whole 128-byte lines.
    return push_in_blocks(shares_result, lanes, packets, block_packets, 8)


def push_in_blocks(
    shares_result: bool, lanes: int, packets: int, block_packets: int, row_multiple: int
) -> Schedule | None:
    """None if the packets fit neither the mailboxes nor the threads' registers."""
    row = min(-(-block_packets // row_multiple), THREADS // lanes // row_multiple) * row_multiple
    items = -(-block_packets // row)
    if items > _PUSHED_PER_THREAD or block_packets * (1 + shares_result) > _native.INBOX_PACKETS:
        return None
    return Schedule(True, shares_result, packets, -(-packets // block_packets), (row, lanes), items)
