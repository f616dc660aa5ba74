"""Chooses a matmul's tiles from its shape and the GPU, by a model of the time they take."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from jax_ext._device import MAX_SHARED_BYTES

PANEL = 64  # Elements along K in one step of the main loop.

_STAGING_BYTES = 16 * 1024  # For each consumer warpgroup.
_BARRIER_BYTES = 1024
_MAX_STAGES = 12


def _ceil_div(a: int, b: int) -> int:
    return -(-a // b)


class Problem(NamedTuple):
    m: int
    n: int
    k: int
    batches: int = 1  # Of the result.
    summed_batches: int = 1  # Products that add up to one matrix of the result.

    @property
    def steps(self) -> int:
        return self.summed_batches * _ceil_div(self.k, PANEL)


class Tiling(NamedTuple):
    """A block's tile, and how a cluster's blocks divide M, N or K between them."""

    m: int
    n: int
    cluster_m: int = 1
    cluster_n: int = 1
    split_k: int = 1
    max_stages: int = _MAX_STAGES
    knobs: tuple = ()

    @property
    def consumers(self) -> int:
        return self.m // 64

    @property
    def cluster_size(self) -> int:
        return self.cluster_m * self.cluster_n * self.split_k

    @property
    def stage_bytes(self) -> int:
        return (self.m + self.n) * PANEL * 2

    @property
    def stages(self) -> int:
        room = MAX_SHARED_BYTES - self.consumers * _STAGING_BYTES - _BARRIER_BYTES
        return min(room // self.stage_bytes, self.max_stages)

    @property
    def shared_bytes(self) -> int:
        return self.stages * self.stage_bytes + self.consumers * _STAGING_BYTES + _BARRIER_BYTES

    def cluster_tiles(self, problem: Problem) -> tuple[int, int]:
        """How many clusters' tiles cover one matrix of the result, down and across."""
        return (
            _ceil_div(problem.m, self.m * self.cluster_m),
            _ceil_div(problem.n, self.n * self.cluster_n),
        )

    def tile_count(self, problem: Problem) -> int:
        return problem.batches * math.prod(self.cluster_tiles(problem))

    def waves(self, problem: Problem, multiprocessors: int) -> int:
        return _ceil_div(self.tile_count(problem), max(1, multiprocessors // self.cluster_size))

    def clusters(self, problem: Problem, multiprocessors: int) -> int:
        """The fewest clusters that finish in the same number of waves."""
        if self.split_k > 1:
            return self.tile_count(problem)
        return _ceil_div(self.tile_count(problem), self.waves(problem, multiprocessors))

    def band(self, problem: Problem, multiprocessors: int) -> int:
        """The rows of tiles that make one wave a square of the result."""
        aspect = (self.n * self.cluster_n) / (self.m * self.cluster_m)
        rows = round(math.sqrt(self.clusters(problem, multiprocessors) * aspect))
        return max(1, min(rows, self.cluster_tiles(problem)[0]))


def candidates(problem: Problem) -> Iterator[Tiling]:
    for m in (128, 64):
        for n in (256, 192, 128, 64):
            yield Tiling(m, n)
            if problem.m > m:
                yield Tiling(m, n, cluster_m=2)
            if problem.n > n and m > 64:
                yield Tiling(m, n, cluster_n=2)
            yield from (Tiling(m, n, split_k=s) for s in (2, 4, 8) if s <= problem.steps)


def estimated_microseconds(problem: Problem, tiling: Tiling, multiprocessors: int) -> float:
    loaded = (min(tiling.m, problem.m) / tiling.cluster_n + tiling.n / tiling.cluster_m) * 128
    step = max(tiling.m * tiling.n / 32, loaded / 30) / 1700
    steps = _ceil_div(problem.steps, tiling.split_k)
    return tiling.waves(problem, multiprocessors) * (steps * step + 2 * (tiling.split_k > 1)) + 0.01 * tiling.cluster_n - 0.02 * tiling.cluster_m


def choose_tiling(problem: Problem, multiprocessors: int) -> Tiling:
    return min(
        candidates(problem), key=lambda t: estimated_microseconds(problem, t, multiprocessors)
    )
