"""Times graphs of ranks that are threads, beside NCCL's own collectives."""

import ctypes
import os
import random
import statistics
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jax_ext._testing.threads import Rank, cuda, nccl

ROUNDS = 21
NCCL_SUM, _NCCL_SYMMETRIC = 0, 1

type Times = dict[str, list[float]]


def announce(ranks: int, blocks: int) -> None:
    """Holds NCCL to `blocks`, and says what the figures will mean."""
    # Without support for mixing graphs and streams, which we do not need, NCCL is faster.
    os.environ |= {"NCCL_MAX_CTAS": str(blocks), "NCCL_GRAPH_MIXING_SUPPORT": "0"}
    gpus, card = cuda("cuDeviceGetCount"), cuda("cuDeviceGetName", 64, 0).split(b"\0")[0].decode()
    print(f"{gpus} x {card}, {blocks} blocks a rank. Times are microseconds a call.")
    if gpus < ranks:
        print("Ranks share a GPU, so these show the cost of the protocols, and nothing of NVLink.")


def allocate_for_each_way(rank: Rank, size: int) -> dict[str, int]:
    """Memory for our collectives, and for NCCL's with and without symmetric windows."""
    memory = {
        "ours": rank.allocate(size),
        "windows": rank.allocate(size),
        "plain": int(cuda("cuMemAlloc", size)),
    }
    window = ctypes.byref(ctypes.c_uint64())
    nccl("ncclCommWindowRegister", rank.comm, memory["windows"], size, window, _NCCL_SYMMETRIC)
    return memory


class Timer:
    """Times graphs on one rank. A gate holds the GPU until every rank has queued all its work."""

    def __init__(self, rank: Rank) -> None:
        self.rank = rank
        self.gate = ctypes.c_uint32.from_address(cuda("cuMemAllocHost", 4))
        self.gate.value = 0
        self.start, self.stop = cuda("cuEventCreate", 0), cuda("cuEventCreate", 0)

    def microseconds(self, graph: Any) -> float:
        rank = self.rank
        cuda(
            "cuStreamWaitValue32", rank.stream, ctypes.addressof(self.gate), self.gate.value + 1, 0
        )
        rank.replay(graph)  # Brings the ranks into step.
        cuda("cuEventRecord", self.start, rank.stream)
        rank.replay(graph)
        cuda("cuEventRecord", self.stop, rank.stream)
        rank.rendezvous()
        self.gate.value += 1
        rank.settle()
        return 1e3 * cuda("cuEventElapsedTime", self.start, self.stop)

    def in_turns(self, graphs: Mapping[str, Any], calls: int) -> Times:
        """In an order that changes, because a card's clock depends on what it has just done."""
        times: Times = {way: [] for way in graphs}
        for turn in range(ROUNDS):
            for way in random.Random(turn).sample(list(graphs), len(graphs)):
                times[way].append(self.microseconds(graphs[way]) / calls)
        return times


def medians(by_rank: Sequence[Times]) -> dict[str, float]:
    """A round takes as long as its slowest rank."""
    return {
        way: statistics.median(np.max([times[way] for times in by_rank], 0)) for way in by_rank[0]
    }
