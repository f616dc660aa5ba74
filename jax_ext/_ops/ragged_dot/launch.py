"""Launches ffi/kernels/ragged_dot/ragged_dot.cu."""

from typing import NamedTuple

import jax

from jax_ext._base.numerics import DType
from jax_ext._compiler.headers import KERNELS
from jax_ext._gemm import launch as gemm
from jax_ext._gemm.groups import RowGroups
from jax_ext._gemm.transposed import Operands, RowTiling, Transposed
from jax_ext._kernel.buffer import Buffer
from jax_ext._kernel.decorator import kernel
from jax_ext._kernel.launch import Launch


class GroupedParams(NamedTuple):
    dtype: DType
    transpose_weights: bool = False


def multiply_rows(
    x: jax.Array,
    weights: jax.Array,
    groups: RowGroups,
    params: GroupedParams,
    tiling: RowTiling | None = None,
) -> jax.Array:
    # The kernel has a loop for each width, and a 32-bit result makes those long.
    granule = 32 if params.dtype.itemsize == 2 else 64
    product = Transposed.choose(
        x, weights, groups, params.transpose_weights, granule=granule, tiling=tiling
    )
    return run(product, product.operands(x, [weights], groups), params.dtype)


def run(product: Transposed, operands: Operands[jax.Array], dtype: DType) -> jax.Array:
    padded, _ = _launch(operands, dtype=dtype, product=product)
    return padded[:, : product.columns]


@kernel(KERNELS / "ragged_dot/ragged_dot.cu", name="jax_ext_ragged_dot")
def _launch(operands: Operands[Buffer], *, dtype: DType, product: Transposed) -> Launch:
    out = Buffer((product.strips.rows, gemm.aligned(product.columns, dtype)), dtype)
    return product.launch(operands, [gemm.result_map(out), gemm.matrix(out)], out, OUT=dtype)
