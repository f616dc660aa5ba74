"""Launches ffi/kernels/matmul, or hands the product to cuBLAS."""

import jax
import jax.numpy as jnp

from jax_ext._base.devices import free_multiprocessors
from jax_ext._base.numerics import DType
from jax_ext._compiler.headers import KERNELS
from jax_ext._dispatch import explain_log
from jax_ext._dispatch.route import HandOff, may_use_cublas
from jax_ext._gemm import launch as gemm
from jax_ext._gemm import mixed
from jax_ext._gemm.config import Tiling
from jax_ext._gemm.dense import Dense
from jax_ext._gemm.layout import arrange
from jax_ext._gemm.search import choose_tiling, why_cublas
from jax_ext._kernel.buffer import Buffer
from jax_ext._kernel.decorator import kernel
from jax_ext._kernel.launch import Launch
from jax_ext._ops.matmul.reference import MatmulParams, sides_by_letter, unused_letter, with_lax


def with_kernel(
    a: jax.Array,
    b: jax.Array,
    *,
    params: MatmulParams,
    tiling: Tiling | None = None,
    multiprocessors: int = 0,
) -> list[jax.Array]:
    # For other dtypes XLA would convert an array first.
    may_hand_off = not tiling and a.dtype == b.dtype and params.dtype in (a.dtype, jnp.float32)
    if a.dtype != b.dtype:
        # The terms make one longer contraction, whose sum is rounded once.
        term = unused_letter(params)
        a, b = map(jnp.stack, zip(*mixed.pairs_of_terms(a, b, params.precision), strict=True))
        params = params._replace(a=term + params.a, b=term + params.b)
    sides, multiprocessors = (
        sides_by_letter(a, b, params),
        multiprocessors or free_multiprocessors(),
    )
    swaps, orders, layout = arrange(params[:3], tuple(sides.items()), multiprocessors)
    tiling = tiling or choose_tiling(layout.problem, multiprocessors)
    if (
        may_hand_off
        and may_use_cublas()
        and (reason := why_cublas(layout.problem, tiling, multiprocessors))
    ):
        explain_log.record(HandOff(reason))
        return with_lax(a, b, params=params)

    def reordered(x: jax.Array, *orders: str) -> jax.Array:
        old, new = ([c for c in letters if sides[c] > 1] for letters in orders)
        return x.reshape([sides[c] for c in old]).transpose([old.index(c) for c in new])

    pairs = [(a, params.a), (b, params.b)][:: -1 if swaps else 1]
    operands = [
        gemm.with_aligned_rows(reordered(x, letters, order).reshape(layout.shape(merged)))
        for (x, letters), order, merged in zip(pairs, orders, layout[:3], strict=False)
    ]
    dense = Dense(layout, tiling, multiprocessors)
    result = _launch(*operands, dtype=params.dtype, dense=dense)[..., : layout.size("n")]
    return [reordered(result, orders[2], params.result).reshape([sides[c] for c in params.result])]


@kernel(KERNELS / "matmul/matmul.cu", name="jax_ext_matmul")
def _launch(a: Buffer, b: Buffer, *, dtype: DType, dense: Dense) -> Launch:
    *leading, columns = dense.layout.shape(dense.layout.result)
    out = Buffer((*leading, gemm.aligned(columns, dtype)), dtype)
    return dense.launch(a, b, [dense.result(out)], out, OUT=dtype)
