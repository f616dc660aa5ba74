"""The host's side of <jax_ext/gemm/dense.cuh>."""

import math
from typing import Any, NamedTuple

import numpy as np

from jax_ext._base.numerics import ceil_div
from jax_ext._gemm.config import PANEL, Problem, Tiling
from jax_ext._gemm.launch import last_corner
from jax_ext._kernel.buffer import Buffer

type Shape = tuple[int, ...]


class DenseParams(NamedTuple):
    """Which product of two matrices, or stacks of them, is meant."""

    transpose_a: bool
    transpose_b: bool
    sum_batch: bool
    dtype: np.dtype[Any]
    precision: str | None = None

    def sides(self, a: Shape, b: Shape) -> tuple[int, int, int]:
        """M, N and K."""
        m, k = a[:-3:-1] if self.transpose_a else a[-2:]
        return m, b[-2 if self.transpose_b else -1], k

    def result_shape(self, a: Shape, b: Shape) -> Shape:
        batch = () if self.sum_batch else a[:-2] or b[:-2]
        return (*batch, *self.sides(a, b)[:2])

    def problem(self, a: Shape, b: Shape) -> Problem:
        stack = math.prod(a[:-2] or b[:-2])
        batches, summed = (1, stack) if self.sum_batch else (stack, 1)
        return Problem(*self.sides(a, b), batches, summed, self.transpose_a, self.transpose_b)


def tile_fields(problem: Problem, tiling: Tiling, raster_rows: int) -> dict[str, int]:
    """The `DenseTiles` of a kernel."""
    rows, columns = tiling.cluster_tiles(problem)
    return {
        "batches": problem.batches,
        "rows": rows,
        "columns": columns,
        "raster_rows": raster_rows,
        "steps": ceil_div(problem.k, PANEL),
        "last_row": last_corner(problem.m, tiling.m, problem.transpose_a),
        "last_column": last_corner(problem.n, tiling.n),
        "step_bytes": sum(load.rows for load in tiling.loads(problem)) * 2 * PANEL,
    }


def dense_constants(
    a: Buffer, b: Buffer, out: Buffer, problem: Problem, tiling: Tiling
) -> dict[str, object]:
    rows, columns = tiling.cluster_tiles(problem)
    return {
        "IN": a.dtype,
        "OUT": out.dtype,
        "A_TRANSPOSED": problem.transpose_a,
        "B_TRANSPOSED": problem.transpose_b,
        # Marking such an operand as the first to leave L2 makes it stream a tenth faster.
        "A_READ_ONCE": columns == 1 and a.size >= b.size,
        "B_READ_ONCE": rows == 1 and b.size >= a.size,
    }
