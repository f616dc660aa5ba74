"""Times ways to do one piece of work, ours and NCCL's, as graphs on ranks that are threads."""

import ctypes
import functools
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jax_ext._testing import threads, timer
from jax_ext._testing.check import BF16
from jax_ext._testing.threads import Rank, Step, cuda, nccl

ROUNDS = 21
NCCL_TYPES = {np.dtype(np.float32): 7, BF16: 9}
_NCCL_SUM, _NCCL_SYMMETRIC = 0, 1

type Enqueue = Callable[[int], None]


class Way(NamedTuple):
    """One way to do a contest's work on one rank."""

    work: Sequence[Step | Enqueue]
    result: int | None  # Its address, if it is to be checked.
    in_place: bool = False


class Contest(NamedTuple):
    name: str
    ways: Callable[[Rank, Mapping[str, int]], dict[str, Way]]  # Gets memory for each library.
    result_count: int
    calls: int  # In one graph.
    # Every rank's exact result. Without it, each way must come close to the first, in bfloat16.
    expected: np.ndarray | None = None


def announce(ranks: int, blocks: int) -> None:
    """Holds NCCL to `blocks`, and says what the figures will mean."""
    # Without support for mixing graphs and streams, which we do not need, NCCL is faster.
    os.environ |= {"NCCL_MAX_CTAS": str(blocks), "NCCL_GRAPH_MIXING_SUPPORT": "0"}
    gpus, card = cuda("cuDeviceGetCount"), cuda("cuDeviceGetName", 64, 0).split(b"\0")[0].decode()
    print(f"{gpus} x {card}, {blocks} blocks a rank. Times are microseconds a call.")
    if gpus < ranks:
        print("Ranks share a GPU, so these show the cost of the protocols, and nothing of NVLink.")


def collective(
    rank: Rank, library: str, ours: Any, name: str, x: int, y: int, count: int, dtype: Any = BF16
) -> Step | Enqueue:
    if library == "ours":
        return ours, [x, y]
    operation = [_NCCL_SUM] * ("Reduce" in name)
    return functools.partial(nccl, name, x, y, count, NCCL_TYPES[dtype], *operation, rank.comm)


def _allocate(rank: Rank, size: int) -> dict[str, int]:
    """Memory for our collectives, and for NCCL's with and without symmetric windows."""
    memory = {
        "ours": rank.allocate(size),
        "windows": rank.allocate(size),
        "plain": int(cuda("cuMemAlloc", size)),
    }
    window = ctypes.byref(ctypes.c_uint64())
    nccl("ncclCommWindowRegister", rank.comm, memory["windows"], size, window, _NCCL_SYMMETRIC)
    return memory


def _load(rank: Rank, way: Way) -> Enqueue:
    rank.settle()
    parts = [part if callable(part) else rank.program([part]) for part in way.work]
    rank.settle()
    for part in parts:
        if not callable(part):
            part.initialize(rank.stream)

    def enqueue(stream: int) -> None:
        for part in parts:
            (part if callable(part) else part.execute)(stream)

    return enqueue


def _measure(
    rank: Rank, contest: Contest, memory: Mapping[str, int], clock: timer.Clock[Any]
) -> dict[str, float]:
    graphs, loaded, first = {}, {}, None
    count, exact = contest.result_count, contest.expected
    dtype = BF16 if exact is None else exact.dtype
    for name, way in contest.ways(rank, memory).items():
        loaded[name] = _load(rank, way)
        if way.result and not way.in_place:
            cuda("cuMemsetD8Async", way.result, 0xFF, count * dtype.itemsize, rank.stream)
        rank.settle()
        loaded[name](rank.stream)
        rank.settle()
        if way.result and exact is not None:
            got = rank.read(way.result, count, dtype)
            assert np.array_equal(got, exact[rank.index]), (contest.name, name)
        elif way.result:
            got = rank.read(way.result, count, dtype)[::61].astype(np.float32)
            first = got if first is None else first
            # NCCL rounds a sum at each hop.
            assert np.linalg.norm(got - first) <= 1e-2 * np.linalg.norm(first), (contest.name, name)
        rank.settle()
        graphs[name] = rank.capture(loaded[name], contest.calls)
    rank.settle()
    times = timer.medians(graphs, clock, ROUNDS, shuffled=True)
    return {name: times[name] / contest.calls for name in times}


def run(ranks: int, contests: Sequence[Contest], memory_bytes: int) -> list[dict[str, float]]:
    """Checks every way, and gives its microseconds a call."""

    def body(rank: Rank) -> list[dict[str, float]]:
        memory, clock = _allocate(rank, memory_bytes), timer.graph_replay(rank)
        return [_measure(rank, contest, memory, clock) for contest in contests]

    return threads.run(ranks, body)[0]
