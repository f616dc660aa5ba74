"""Launches ffi/kernels/matmul."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jax_ext._base.devices import multiprocessor_count
from jax_ext._base.numerics import DType
from jax_ext._compiler.headers import KERNELS
from jax_ext._gemm import launch as gemm
from jax_ext._gemm import mixed
from jax_ext._gemm.config import Problem, Tiling
from jax_ext._gemm.dense import DenseParams, dense_constants, tile_fields
from jax_ext._gemm.search import choose_tiling
from jax_ext._kernel.buffer import Buffer
from jax_ext._kernel.decorator import kernel
from jax_ext._kernel.launch import Launch, int_struct
from jax_ext._ops.matmul.reference import MatmulParams, sides_by_letter, unused_letter


def with_kernel(a: jax.Array, b: jax.Array, *, params: MatmulParams) -> list[jax.Array]:
    """Merges dimensions into the kernel's stack, M, N and K, with no copy wherever that can be."""
    if a.dtype != b.dtype:
        # The terms make one longer contraction, whose sum is rounded once.
        term = unused_letter(params)
        a, b = map(jnp.stack, zip(*mixed.pairs_of_terms(a, b, params.precision), strict=True))
        params = params._replace(a=term + params.a, b=term + params.b)
    if params.result[-1:] not in params.b:
        a, b, params = b, a, params._replace(a=params.b, b=params.a)
    sides = sides_by_letter(a, b, params)
    n = _last_run(params.result, [params.b], outside=params.a)
    m = _last_run(params.result.removesuffix(n), [params.a], outside=params.b)
    stack = params.result.removesuffix(m + n)
    k = "".join(letter for letter in params.a if letter not in params.result)
    # The kernel either keeps a stack of products or adds it up.
    if sums_stack := not stack and (run := _last_run(k, params[:2])) != k:
        stack, k = k.removesuffix(run), run

    def size(letters: str) -> int:
        return math.prod(sides[letter] for letter in letters)

    def as_matrices(x: jax.Array, letters: str, outer: str) -> tuple[jax.Array, bool]:
        """Also whether K comes last. A vector is read as a row, as a column would need padding."""
        ends_with_k = not outer or letters[-1] in k
        rows, columns = (outer, k) if ends_with_k else (k, outer)
        x = x.transpose([letters.index(c) for c in stack + rows + columns if c in letters])
        matrix, held = (size(rows), size(columns)), [sides[c] if c in letters else 1 for c in stack]
        if math.prod(held) == 1:
            return x.reshape(matrix), ends_with_k
        spread = jnp.broadcast_to(x.reshape(*held, *matrix), (*(sides[c] for c in stack), *matrix))
        return spread.reshape(-1, *matrix), ends_with_k

    (a, a_ends_with_k), (b, b_ends_with_k) = (
        as_matrices(a, params.a, m),
        as_matrices(b, params.b, n),
    )
    merged = DenseParams(not a_ends_with_k, b_ends_with_k, sums_stack, params.dtype)
    return [multiply(a, b, merged).reshape([sides[c] for c in params.result])]


def _last_run(letters: str, inside: Sequence[str], outside: str = "") -> str:
    """The longest end of `letters` that stands in one piece in each of `inside`."""
    ends = (letters[start:] for start in range(len(letters) + 1))
    return next(e for e in ends if all(e in x for x in inside) and set(e).isdisjoint(outside))


def multiply(
    a: jax.Array,
    b: jax.Array,
    params: DenseParams,
    tiling: Tiling | None = None,
    multiprocessors: int = 0,
) -> jax.Array:
    problem, multiprocessors = (
        params.problem(a.shape, b.shape),
        multiprocessors or multiprocessor_count(),
    )
    padded = _launch(
        gemm.with_aligned_rows(a),
        gemm.with_aligned_rows(b),
        dtype=params.dtype,
        problem=problem,
        tiling=tiling or choose_tiling(problem, multiprocessors),
        multiprocessors=multiprocessors,
    )
    return padded[..., : problem.n].reshape(params.result_shape(a.shape, b.shape))


@kernel(KERNELS / "matmul/matmul.cu", name="jax_ext_matmul")
def _launch(
    a: Buffer, b: Buffer, *, dtype: DType, problem: Problem, tiling: Tiling, multiprocessors: int
) -> Launch:
    out = Buffer((problem.batches, problem.m, gemm.aligned(problem.n, dtype)), dtype)
    load_a, load_b = tiling.loads(problem)
    # The kernel's `Problem`.
    fields = int_struct(
        **tile_fields(problem, tiling, tiling.raster_rows(problem, multiprocessors)),
        summed_batches=problem.summed_batches,
        a_batched=a.ndim == 3,
        b_batched=b.ndim == 3,
    )
    return gemm.launch(
        tiling,
        tiling.clusters(problem, multiprocessors),
        [
            gemm.operand_map(a, load_a.box_rows),
            gemm.operand_map(b, load_b.box_rows),
            gemm.result_map(out),
            fields,
        ],
        out,
        **dense_constants(a, b, out, problem, tiling),
    )
