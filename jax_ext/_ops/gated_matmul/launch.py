"""Launches ffi/kernels/gated_matmul."""

import functools

import jax

from jax_ext._compiler.headers import KERNELS
from jax_ext._dispatch.primitives import Results
from jax_ext._gemm.epilogue.function import Function
from jax_ext._gemm.epilogue.tracing import to_program
from jax_ext._gemm.transposed import Operands, RowTiling, Transposed
from jax_ext._kernel.buffer import Buffer
from jax_ext._kernel.launch import Launch
from jax_ext._ops.gated_matmul.reference import GatedParams, from_factors


def with_kernel(
    x: jax.Array,
    w_gate: jax.Array,
    w_up: jax.Array,
    *groups: jax.Array,
    params: GatedParams,
    tiling: RowTiling | None = None,
) -> Results:
    rows, function = x.reshape(-1, x.shape[-1]), _function(params)
    weights = [w_gate] if params.is_packed else [w_gate, w_up]
    how = Transposed.choose(rows, w_gate, groups, False, products=2, tiling=tiling)
    run = function.in_kernel(KERNELS / "gated_matmul/gated.cu", "jax_ext_gated_matmul", _describe)
    padded, _ = run(how.operands(rows, weights, groups), function=function, how=how)
    return [y[:, : how.columns].reshape(*x.shape[:-1], -1) for y in padded]


@functools.cache
def _function(params: GatedParams) -> Function:
    factor = jax.ShapeDtypeStruct((), params.dtype)
    jaxpr = jax.make_jaxpr(functools.partial(from_factors, params=params))(factor, factor)
    return Function(to_program(jaxpr, (), products=2)[0], products=2)


def _describe(operands: Operands[Buffer], *, function: Function, how: Transposed) -> Launch:
    fields, results = function.fields([], how.strips.rows, how.columns)
    return how.launch(operands, [fields], results)
