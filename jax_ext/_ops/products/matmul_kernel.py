"""Launches ffi/kernels/matmul.cu."""

import math
from typing import Any, NamedTuple

import jax
import numpy as np

from jax_ext._buffer import Buffer
from jax_ext._compiler.headers import KERNELS
from jax_ext._device import multiprocessor_count
from jax_ext._kernel import kernel
from jax_ext._launch import Launch
from jax_ext._ops.products.matmul_tiling import PANEL, Problem, Tiling, choose_tiling
from jax_ext._ops.products.operands import (
    DType,
    aligned,
    ceil_div,
    int_struct,
    last_corner,
    operand_map,
    result_map,
    with_aligned_rows,
)

type Shape = tuple[int, ...]


class Form(NamedTuple):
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


def multiply(
    a: jax.Array, b: jax.Array, form: Form, tiling: Tiling | None = None, multiprocessors: int = 0
) -> jax.Array:
    problem, multiprocessors = (
        form.problem(a.shape, b.shape),
        multiprocessors or multiprocessor_count(),
    )
    padded = _launch(
        with_aligned_rows(a),
        with_aligned_rows(b),
        dtype=form.dtype,
        problem=problem,
        tiling=tiling or choose_tiling(problem, multiprocessors),
        multiprocessors=multiprocessors,
    )
    return padded[..., : problem.n].reshape(form.result_shape(a.shape, b.shape))


def tile_fields(problem: Problem, tiling: Tiling, raster_rows: int) -> dict[str, int]:
    """The `DenseTiles` of ffi/kernels/gemm/dense.cuh."""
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


@kernel(KERNELS / "matmul/matmul.cu", name="jax_ext_matmul")
def _launch(
    a: Buffer, b: Buffer, *, dtype: DType, problem: Problem, tiling: Tiling, multiprocessors: int
) -> Launch:
    out = Buffer((problem.batches, problem.m, aligned(problem.n, dtype)), dtype)
    load_a, load_b = tiling.loads(problem)
    # The kernel's `Problem`.
    fields = int_struct(
        **tile_fields(problem, tiling, tiling.raster_rows(problem, multiprocessors)),
        summed_batches=problem.summed_batches,
        a_batched=a.ndim == 3,
        b_batched=b.ndim == 3,
    )
    return tiling.launch(
        tiling.clusters(problem, multiprocessors),
        [operand_map(a, load_a.box_rows), operand_map(b, load_b.box_rows), result_map(out), fields],
        out,
        **dense_constants(a, b, out, problem, tiling),
    )
