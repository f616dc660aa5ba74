"""A GEMM's sides, and how blocks and clusters tile them."""

import math
from typing import NamedTuple

from jax_ext._base.devices import MAX_SHARED_BYTES
from jax_ext._base.numerics import ceil_div

PANEL = 64  # Elements along K in one step of the main loop.
GPCS = 8  # The chip's groups of multiprocessors. A grid's clusters are dealt to them in turn.

_STAGING_BYTES = 16 * 1024  # For each consumer warpgroup.
_BARRIER_BYTES = 1024
_MAX_STAGES = 12

# A cluster cannot span two GPCs, so larger ones leave some multiprocessors idle.
# From cuOccupancyMaxActiveClusters; a wrong figure costs time, never correctness.
_USABLE_OF_132 = {1: 132, 2: 132, 3: 117, 4: 120, 8: 120}


def _whole_panels(side: int) -> int:
    return PANEL * ceil_div(side, PANEL)


class Problem(NamedTuple):
    m: int
    n: int
    k: int
    batches: int = 1  # Of the result.
    summed_batches: int = 1  # Products that add up to one matrix of the result.
    transpose_a: bool = False
    transpose_b: bool = False
    is_block_scaled: bool = False  # Of e4m3, in which two elements count as one.

    @property
    def steps(self) -> int:
        return self.summed_batches * ceil_div(self.k, PANEL)


class Load(NamedTuple):
    """How one operand's tile reaches a block in each step, in rows of up to 128 bytes."""

    rows: int  # That arrive.
    issued: int  # That this block fetches from L2.
    box_rows: int  # Of one copy.
    straddling: float  # The share of rows that lie across two cache lines.
    row_bytes: int


def _load(side: int, k: int, tile: int, sharers: int, k_major: bool) -> Load:
    if k_major:
        # Rows past a short operand only feed results that are never stored, so they stay unloaded.
        rows = min(tile, side) if sharers == 1 else tile
        box_rows, alignment = rows // sharers, math.gcd(ceil_div(k, 8), 8)
    else:
        rows = _whole_panels(tile)
        box_rows, alignment = PANEL // sharers, math.gcd(ceil_div(side, 8), tile // 8, 8)
    row = PANEL if k_major else min(tile, PANEL)
    straddling = max(0, row // 8 - alignment) / 8
    return Load(rows, rows // sharers, box_rows, straddling, 2 * row)


class Tiling(NamedTuple):
    """A block's tile, and how a cluster's blocks divide M, N or K between them.

    `stream_k` clusters share the steps of the tiles that fill no whole wave.
    """

    m: int
    n: int
    cluster_m: int = 1
    cluster_n: int = 1
    split_k: int = 1
    stream_k: int = 0

    @property
    def consumers(self) -> int:
        return self.m // 64

    @property
    def cluster_size(self) -> int:
        return self.cluster_m * self.cluster_n * self.split_k

    @property
    def stage_bytes(self) -> int:
        return (self.m + _whole_panels(self.n)) * PANEL * 2

    @property
    def stages(self) -> int:
        room = MAX_SHARED_BYTES - self.consumers * _STAGING_BYTES - _BARRIER_BYTES
        return min(room // self.stage_bytes, _MAX_STAGES)

    @property
    def shared_bytes(self) -> int:
        return self.stages * self.stage_bytes + self.consumers * _STAGING_BYTES + _BARRIER_BYTES

    @property
    def in_words(self) -> str:
        words = f"tiles of {self.m}x{self.n}, {self.stages} stages"
        if self.split_k > 1:
            return f"{words}, K split {self.split_k} ways"
        words += f", clusters of {self.cluster_m}x{self.cluster_n}" * (self.cluster_size > 1)
        return words + ", stream-K" * (self.stream_k > 0)

    def loads(self, problem: Problem) -> tuple[Load, Load]:
        return (
            _load(problem.m, problem.k, self.m, self.cluster_n, not problem.transpose_a),
            _load(problem.n, problem.k, self.n, self.cluster_m, problem.transpose_b),
        )

    def cluster_tiles(self, problem: Problem) -> tuple[int, int]:
        """How many clusters' tiles cover one matrix of the result, down and across."""
        return (
            ceil_div(problem.m, self.m * self.cluster_m),
            ceil_div(problem.n, self.n * self.cluster_n),
        )

    def tile_count(self, problem: Problem) -> int:
        return problem.batches * math.prod(self.cluster_tiles(problem))

    def resident_clusters(self, multiprocessors: int) -> int:
        usable = multiprocessors * _USABLE_OF_132[self.cluster_size] // 132
        return max(1, usable // self.cluster_size)

    def waves(self, problem: Problem, multiprocessors: int) -> int:
        return ceil_div(self.tile_count(problem), self.resident_clusters(multiprocessors))

    def last_tiles(self, problem: Problem, multiprocessors: int) -> int:
        """Those that are left after the whole waves."""
        return self.tile_count(problem) % self.resident_clusters(multiprocessors)

    def clusters(self, problem: Problem, multiprocessors: int) -> int:
        """The fewest clusters that finish in the same number of waves."""
        if self.stream_k:
            is_all_shared = self.waves(problem, multiprocessors) == 1
            return self.stream_k if is_all_shared else self.resident_clusters(multiprocessors)
        if self.split_k > 1:
            return self.tile_count(problem)
        return ceil_div(self.tile_count(problem), self.waves(problem, multiprocessors))

    def raster_rows(self, problem: Problem, multiprocessors: int) -> int:
        """The rows of tiles that make one wave about a square of the result.

        With a power of two, the clusters of one GPC have the same rows, whose loads L2 merges.
        """
        rows, _ = self.cluster_tiles(problem)
        aspect = (self.n * self.cluster_n) / (self.m * self.cluster_m)
        square = 2 ** max(0, round(math.log2(self.clusters(problem, multiprocessors) * aspect) / 2))
        if self.waves(problem, multiprocessors) == 1:  # Then any order reads as much from memory.
            return min(GPCS, 1 << rows.bit_length() - 1)
        return min(square, rows)
