"""A model of a dense product's time.

It is fitted to times on an H200, or for block scales on an H100. benchmarks/matmul_tilings.py shows
how well it does without block scales.
"""

from jax_ext._base.numerics import ceil_div
from jax_ext._gemm.config import GPCS, Problem, Tiling


def estimated_microseconds(problem: Problem, tiling: Tiling, multiprocessors: int) -> float:
    waves = tiling.waves(problem, multiprocessors)
    steps = ceil_div(problem.steps, tiling.split_k)
    multicasts = tiling.cluster_m * tiling.cluster_n - 1
    area = tiling.m * tiling.n / (128 * 256)
    filled = area * min(1, 16 * ceil_div(problem.m, 16) / tiling.m)  # By warps that have rows.
    in_a_block, summing = float(waves * steps), 0.0
    if tiling.split_k > 1:
        summing = waves * (4.11 * filled + 0.174 * tiling.split_k)
    if tiling.stream_k:
        tiles = tiling.last_tiles(problem, multiprocessors)
        in_a_block += ceil_div(tiles * steps, tiling.stream_k) - steps
        in_a_block *= 1.005  # So that a gain too small to measure does not cost scratch memory.
        summing = _stream_k_sum_microseconds(tiling.stream_k, tiles, filled)

    # A step waits for the tensor cores, its rows or a free stage. A tile ends with its store.
    rows = sum(load.rows for load in tiling.loads(problem))
    multiplying, storing = 0.593 * area + rows / 14_200, 0.175 + 0.944 * area
    if problem.is_block_scaled:  # A warpgroup on its own cannot multiply while it scales.
        multiplying = max(0.08 + 0.665 * area, 0.12 + tiling.n / 640)
        if area <= 0.25:  # Then it has the registers to keep two products in flight.
            multiplying = 0.04 + tiling.n * tiling.consumers / 640
        storing += 0.7 * area**2
    step = max(multiplying, rows / (1100 if multicasts else 1250), 1.03 / tiling.stages)
    in_blocks = in_a_block * step + waves * storing

    # L2 serves a fixed number of lines a microsecond, to all blocks together.
    all_steps = steps * tiling.tile_count(problem) * tiling.cluster_size
    in_l2 = all_steps * _lines_a_step(problem, tiling, multiprocessors) / 81_600

    m, n, k = problem.m, problem.n, problem.k
    in_memory = 2 * problem.batches * (problem.summed_batches * (m + n) * k + m * n) / 4.45e6

    # The three overlap, though not perfectly when they are close.
    overlapped = (in_blocks**4.25 + in_l2**4.25 + in_memory**4.25) ** (1 / 4.25)
    return 1.94 + overlapped + summing + 0.075 * multicasts


def _lines_a_step(problem: Problem, tiling: Tiling, multiprocessors: int) -> float:
    """Of one block. L2 merges loads that repeat one in the same GPC, unless they are multicast."""
    together = min(
        tiling.clusters(problem, multiprocessors), tiling.resident_clusters(multiprocessors)
    )
    in_a_gpc = max(1, together / GPCS)
    # The rows and columns of tiles in a wave. Stream-K's shares of a tile load different parts.
    down, across = tiling.cluster_tiles(problem)
    across_wave = min(across, max(1, together / tiling.raster_rows(problem, multiprocessors)))
    down_wave = min(down, max(1, together / across_wave))
    shares = max(1, tiling.stream_k / tiling.tile_count(problem))
    # Only blocks in step merge. They drift apart from wave to wave, and most in a stack of groups.
    merging = 0.92 if tiling.cluster_size == 1 else 0.63
    if tiling.waves(problem, multiprocessors) > 1:
        merging = 0.55 if problem.batches == 1 else 0

    def unmerged(tiles: float) -> float:
        distinct = tiles * (1 - (1 - 1 / tiles) ** in_a_gpc)  # If they were dealt at random.
        return 1 - merging * (1 - distinct / in_a_gpc)

    a, b = (load.issued * (1 + load.straddling) for load in tiling.loads(problem))
    a *= unmerged(down_wave * shares) if tiling.cluster_n == 1 else 1
    b *= unmerged(across_wave * shares) if tiling.cluster_m == 1 else 1
    return a + b


def _stream_k_sum_microseconds(clusters: int, tiles: int, area: float) -> float:
    """Uneven ranges give a cluster two shares to store, and a tile one more to load."""
    is_uneven = clusters % tiles > 0
    loaded = ceil_div(clusters, tiles) - 1 + is_uneven
    return 1.07 + 1.14 * is_uneven + (1 + is_uneven) * 4.46 * area + loaded * (0.18 + 0.79 * area)
