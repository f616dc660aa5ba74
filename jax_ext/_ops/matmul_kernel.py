"""Launches ffi/kernels/matmul.cu."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_ext._buffer import Buffer
from jax_ext._compiler.headers import KERNELS
from jax_ext._device import multiprocessor_count
from jax_ext._kernel import kernel
from jax_ext._launch import Launch
from jax_ext._ops.matmul_tiling import PANEL, Load, Problem, Tiling, choose_tiling
from jax_ext._tensor_map import TensorMap

type Shape = tuple[int, ...]

_OPERAND_DTYPES = ("bfloat16", "float16")
_WARP_ROWS = 16


class Form(NamedTuple):
    """Which product of two matrices, or stacks of them, is meant."""

    transpose_a: bool
    transpose_b: bool
    sum_batch: bool
    dtype: np.dtype[Any]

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


def why_unsupported(a: jax.Array, b: jax.Array, form: Form) -> str | None:
    if a.dtype.name not in _OPERAND_DTYPES:
        return f"the kernel takes bfloat16 or float16 operands, not {a.dtype}"
    if form.dtype.name not in (*_OPERAND_DTYPES, "float32"):
        return f"the kernel gives bfloat16, float16 or float32, not {form.dtype}"
    # TMA's coordinates are 32-bit, and a tile may hang over the edge.
    if max(*a.shape, *b.shape) > 2**31 - 1024:
        return f"the kernel takes sides below 2**31, not {a.shape} and {b.shape}"
    return None


def multiply(a: jax.Array, b: jax.Array, form: Form, tiling: Tiling | None = None) -> jax.Array:
    problem = form.problem(a.shape, b.shape)
    tiling = tiling or choose_tiling(problem, multiprocessor_count())
    padded = _launch(
        _with_aligned_rows(a), _with_aligned_rows(b), form=form, problem=problem, tiling=tiling
    )
    return padded[..., : problem.n].reshape(form.result_shape(a.shape, b.shape))


def _aligned(columns: int, dtype: np.dtype[Any]) -> int:
    """TMA needs each row to start on 16 bytes."""
    return columns + -columns % (16 // dtype.itemsize)


def _with_aligned_rows(x: jax.Array) -> jax.Array:
    extra = _aligned(x.shape[-1], x.dtype) - x.shape[-1]
    return jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, extra)]) if extra else x


def _operand_map(x: Buffer, load: Load) -> TensorMap:
    return TensorMap(x, (1, load.box_rows, PANEL), shape=(1, *x.shape)[-3:], swizzle=128)


def _last_corner(side: int, tile: int, contiguous: bool) -> int:
    """A copy must start on 16 bytes along a dimension that is contiguous in any of the arrays."""
    return max(0, side + (-side % 8 if contiguous else 0) - tile)


@kernel(KERNELS / "matmul.cu", name="jax_ext_matmul")
def _launch(a: Buffer, b: Buffer, *, form: Form, problem: Problem, tiling: Tiling) -> Launch:
    out = Buffer((problem.batches, problem.m, _aligned(problem.n, form.dtype)), form.dtype)
    rows, columns = tiling.cluster_tiles(problem)
    load_a, load_b = tiling.loads(problem)
    # The kernel's `Problem`.
    fields = {
        "batches": problem.batches,
        "rows": rows,
        "columns": columns,
        "band": tiling.band(problem, multiprocessor_count()),
        "steps": -(-problem.k // PANEL),
        "summed_batches": problem.summed_batches,
        "a_batched": a.ndim == 3,
        "b_batched": b.ndim == 3,
        "last_row": _last_corner(problem.m, tiling.m, form.transpose_a),
        "last_column": _last_corner(problem.n, tiling.n, True),
        "step_bytes": (load_a.rows + load_b.rows) * 2 * PANEL,
    }
    return Launch(
        args=[
            _operand_map(a, load_a),
            _operand_map(b, load_b),
            TensorMap(out, (1, _WARP_ROWS, 128 // out.dtype.itemsize), swizzle=128),
            np.array(tuple(fields.values()), [(name, np.int32) for name in fields]),
        ],
        outputs=out,
        grid=tiling.clusters(problem, multiprocessor_count()) * tiling.cluster_size,
        block=128 * (tiling.consumers + 1),
        cluster=tiling.cluster_size,
        shared_memory=tiling.shared_bytes,
        constants={
            "IN": a.dtype,
            "OUT": out.dtype,
            "A_TRANSPOSED": form.transpose_a,
            "B_TRANSPOSED": form.transpose_b,
            # Marking such an operand as the first to leave L2 makes it stream a tenth faster.
            "A_READ_ONCE": columns == 1 and a.size >= b.size,
            "B_READ_ONCE": rows == 1 and b.size >= a.size,
            "TILE_M": tiling.m,
            "TILE_N": tiling.n,
            "CLUSTER_M": tiling.cluster_m,
            "CLUSTER_N": tiling.cluster_n,
            "SPLIT_K": tiling.split_k,
            "STAGES": tiling.stages,
            "SHARED_BYTES": tiling.shared_bytes,
        },
    )
