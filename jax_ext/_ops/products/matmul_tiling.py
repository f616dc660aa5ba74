"""Chooses a matmul's tiles from its shape and the GPU, by a model of the time they take."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from jax_ext._device import MAX_SHARED_BYTES
from jax_ext._launch import Builtin
from jax_ext._ops.products.operands import ceil_div

PANEL = 64  # Elements along K in one step of the main loop.

_STAGING_BYTES = 16 * 1024  # For each consumer warpgroup.
_BARRIER_BYTES = 1024
_MAX_STAGES = 12

_TILES = [(128, n) for n in (256, 224, 192, 160, 128, 64)] + [(64, n) for n in (256, 192, 128, 64)]
_CLUSTERS = [(1, 1), (2, 1), (1, 2), (2, 2), (4, 1), (4, 2)]
_SPLITS = [2, 3, 4, 8]

# A cluster cannot span two of the chip's groups of multiprocessors, so larger ones leave some
# idle. From cuOccupancyMaxActiveClusters; a wrong figure costs time, never correctness.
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

    @property
    def steps(self) -> int:
        return self.summed_batches * ceil_div(self.k, PANEL)


class Load(NamedTuple):
    """How one operand's tile reaches a block in each step, in rows of 128 bytes."""

    rows: int  # That arrive.
    issued: int  # That this block fetches from L2.
    box_rows: int  # Of one copy.
    straddling: float  # The share of rows that lie across two cache lines.


def _load(side: int, k: int, tile: int, sharers: int, k_major: bool) -> Load:
    if k_major:
        # Rows past a short operand only feed results that are never stored, so they stay unloaded.
        rows = min(tile, side) if sharers == 1 else tile
        box_rows, alignment = rows // sharers, math.gcd(ceil_div(k, 8), 8)
    else:
        rows = _whole_panels(tile)
        box_rows, alignment = PANEL // sharers, math.gcd(ceil_div(side, 8), tile // 8, 8)
    return Load(rows, rows // sharers, box_rows, 1 - alignment / 8)


class Tiling(NamedTuple):
    """A block's tile, and how a cluster's blocks divide M, N or K between them."""

    m: int
    n: int
    cluster_m: int = 1
    cluster_n: int = 1
    split_k: int = 1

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
        return words + f", clusters of {self.cluster_m}x{self.cluster_n}" * (self.cluster_size > 1)

    def launch(
        self, clusters: int, args: Sequence[object], outputs: object, **constants: object
    ) -> Builtin:
        return Builtin(
            method=self.in_words,
            args=args,
            outputs=outputs,
            grid=clusters * self.cluster_size,
            block=128 * (self.consumers + 1),
            cluster=self.cluster_size,
            shared_memory=self.shared_bytes,
            constants={
                **constants,
                "TILE_M": self.m,
                "TILE_N": self.n,
                "CLUSTER_M": self.cluster_m,
                "CLUSTER_N": self.cluster_n,
                "SPLIT_K": self.split_k,
                "STAGES": self.stages,
                "SHARED_BYTES": self.shared_bytes,
            },
        )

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

    def clusters(self, problem: Problem, multiprocessors: int) -> int:
        """The fewest clusters that finish in the same number of waves."""
        if self.split_k > 1:
            return self.tile_count(problem)
        return ceil_div(self.tile_count(problem), self.waves(problem, multiprocessors))

    def raster_rows(self, problem: Problem, multiprocessors: int) -> int:
        """The rows of tiles that make one wave a square of the result."""
        aspect = (self.n * self.cluster_n) / (self.m * self.cluster_m)
        rows = round(math.sqrt(self.clusters(problem, multiprocessors) * aspect))
        return max(1, min(rows, self.cluster_tiles(problem)[0]))


def candidates(problem: Problem) -> Iterator[Tiling]:
    for m, n in _TILES:
        for down, across in _CLUSTERS:
            fills = problem.m > (down - 1) * m and problem.n > (across - 1) * n
            # A shared tile is loaded whole, and TMA is slow outside an array.
            if fills and (across == 1 or problem.m >= m):
                yield Tiling(m, n, down, across)
        yield from (Tiling(m, n, split_k=parts) for parts in _SPLITS if parts <= problem.steps)


def estimated_microseconds(problem: Problem, tiling: Tiling, multiprocessors: int) -> float:
    """Fitted to times on an H200. benchmarks/matmul_tilings.py shows how well it does."""
    loads, waves = tiling.loads(problem), tiling.waves(problem, multiprocessors)
    steps = ceil_div(problem.steps, tiling.split_k)
    area = tiling.m * tiling.n / (128 * 256)

    # A step waits for the tensor cores or for its rows to arrive; a tile ends with its store.
    step = max(0.584 * area, 0.04 + sum(load.rows for load in loads) / 1190)
    in_blocks = waves * (steps * step + 1.2 * area)

    # L2 serves a fixed number of lines a microsecond, to all blocks together.
    lines = sum(load.issued * (1 + load.straddling) for load in loads)
    in_l2 = lines * steps * tiling.tile_count(problem) * tiling.cluster_size / 72_000

    m, n, k = problem.m, problem.n, problem.k
    in_memory = 2 * problem.batches * (problem.summed_batches * (m + n) * k + m * n) / 4.5e6

    # The three overlap, though not perfectly when they are close.
    overlapped = (in_blocks**4 + in_l2**4 + in_memory**4) ** (1 / 4)
    if tiling.split_k > 1:
        return 2.5 + overlapped + waves * (2.5 + 1.2 * tiling.split_k * area)
    return 2.5 + overlapped + 0.07 * (tiling.cluster_size - 1)


def choose_tiling(
    problem: Problem, multiprocessors: int, allows: Callable[[Tiling], bool] | None = None
) -> Tiling:
    return min(
        filter(allows, candidates(problem)),
        key=lambda tiling: estimated_microseconds(problem, tiling, multiprocessors),
    )
