"""Chooses a GEMM's tiles from its shape and the GPU, by a model of the time they take."""

from collections.abc import Callable, Iterator

from jax_ext._base.numerics import ceil_div
from jax_ext._gemm.config import Problem, Tiling

_TILES = [(128, n) for n in (256, 224, 192, 160, 128, 64)] + [(64, n) for n in (256, 192, 128, 64)]
_CLUSTERS = [(1, 1), (2, 1), (1, 2), (2, 2), (4, 1), (4, 2)]
_SPLITS = [2, 3, 4, 8]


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
