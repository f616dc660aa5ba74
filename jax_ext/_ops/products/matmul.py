"""`matmul`: the primitive and its rules.

The primitive takes matrices, or stacks of them, each optionally transposed. With `sum_batch` it
adds up the stack of products. That family holds its own derivatives, so none needs a copy.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, xla
from jax.typing import ArrayLike, DTypeLike

from jax_ext import _routes, _types
from jax_ext._ops.products import matmul_kernel
from jax_ext._ops.products.matmul_kernel import Form
from jax_ext._ops.products.operands import default_precision, promoted, result_dtype, why_no_kernel


def matmul(
    a: ArrayLike, b: ArrayLike, *, preferred_element_type: DTypeLike | None = None
) -> jax.Array:
    """The matrix product, as `jax.numpy.matmul` defines it.

    On a Hopper GPU, bfloat16 and float16 operands use our kernel, which accumulates in float32.

    Args:
      a: An array of shape `(..., M, K)` or `(K,)`.
      b: An array of shape `(..., K, N)` or `(K,)`. Leading dimensions broadcast with those of `a`.
      preferred_element_type: The result's dtype, if not the operands'.
    """
    lhs, rhs = promoted("matmul", a=a, b=b)
    _check_shapes(lhs.shape, rhs.shape)
    _types.check_whole("jax_ext.matmul", [lhs, rhs])

    # A vector on the right is read as one row, transposed: a column would need padding.
    dtype = result_dtype(preferred_element_type, lhs.dtype)
    form = Form(False, rhs.ndim == 1, False, dtype, default_precision())
    result = _broadcasting_product(lhs, rhs, form)
    return result.squeeze([axis for axis, x in [(-2, lhs), (-1, rhs)] if x.ndim == 1])


def _check_shapes(a: tuple[int, ...], b: tuple[int, ...]) -> None:
    shapes = f"matmul's a has shape {a} and b has shape {b}"
    if not a or not b:
        raise ValueError(f"{shapes}, but neither may be a scalar; use * to scale")
    if a[-1] != b[-2:][0]:
        raise TypeError(f"{shapes}, but a's columns must match b's rows; check their order")
    pairs = zip(reversed(a[:-2]), reversed(b[:-2]), strict=False)
    if any(left != right and 1 not in (left, right) for left, right in pairs):
        raise ValueError(f"{shapes}, but their leading dimensions must be equal or 1")


def product(a: jax.Array, b: jax.Array, form: Form) -> jax.Array:
    return matmul_p.bind(*_types.vary_alike([a, b]), form=form)


def _broadcasting_product(a: jax.Array, b: jax.Array, form: Form) -> jax.Array:
    """Reduces any leading dimensions to the primitive's one."""
    batch = jnp.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    a, b = (x.reshape((1,) * (len(batch) + 2 - x.ndim) + x.shape) for x in (a, b))
    rows, columns, _ = form.sides(a.shape, b.shape)
    # The last leading dimensions, where b does not change, are just more rows of a.
    kept = len(batch)
    while kept and b.shape[kept - 1] == 1 and not form.transpose_a:
        kept -= 1

    def stack(x: jax.Array) -> jax.Array:
        leading, matrix = x.shape[:kept], (math.prod(x.shape[kept:-1]), x.shape[-1])
        if math.prod(leading) == 1:
            return x.reshape(matrix)
        spread = jnp.broadcast_to(x.reshape(*leading, *matrix), (*batch[:kept], *matrix))
        return spread.reshape(math.prod(batch[:kept]), *matrix)

    return product(stack(a), stack(b), form).reshape(*batch, rows, columns)


matmul_p = Primitive("jax_ext_matmul")
matmul_p.def_impl(functools.partial(xla.apply_primitive, matmul_p))


@matmul_p.def_abstract_eval
def _result_type(a: ShapedArray, b: ShapedArray, *, form: Form) -> ShapedArray:
    return _types.result_type([a, b], form.result_shape(a.shape, b.shape), form.dtype)


def _cotangent_of_a(cotangent: jax.Array, a: Any, b: jax.Array, *, form: Form) -> jax.Array:
    g, sum_batch = cotangent.astype(b.dtype), cotangent.ndim > a.aval.ndim
    if form.transpose_a:
        return product(b, g, Form(form.transpose_b, True, sum_batch, b.dtype, form.precision))
    return product(g, b, Form(False, not form.transpose_b, sum_batch, b.dtype, form.precision))


def cotangent_of_b(cotangent: jax.Array, a: jax.Array, b: Any, *, form: Form) -> jax.Array:
    g, sum_batch = cotangent.astype(a.dtype), cotangent.ndim > b.aval.ndim
    if form.transpose_b:
        return product(g, a, Form(True, form.transpose_a, sum_batch, a.dtype, form.precision))
    return product(a, g, Form(not form.transpose_a, False, sum_batch, a.dtype, form.precision))


def _batch(
    operands: Sequence[jax.Array], dims: Sequence[int | None], *, form: Form
) -> tuple[jax.Array, int]:
    mapped = [
        x[None] if dim is None else jnp.moveaxis(x, dim, 0)
        for x, dim in zip(operands, dims, strict=True)
    ]
    rank = max(x.ndim for x in mapped)
    a, b = (x if x.ndim == rank else x[:, None] for x in mapped)
    if not form.sum_batch:
        return _broadcasting_product(a, b, form), 0
    wide = form._replace(sum_batch=False, dtype=jnp.promote_types(form.dtype, np.float32))
    return _broadcasting_product(a, b, wide).sum(1).astype(form.dtype), 0


def _with_lax(a: jax.Array, b: jax.Array, *, form: Form) -> jax.Array:
    left = "z" * (a.ndim - 2) + ("km" if form.transpose_a else "mk")
    right = "z" * (b.ndim - 2) + ("nk" if form.transpose_b else "kn")
    result = "z" * (len(form.result_shape(a.shape, b.shape)) - 2) + "mn"
    wide = jnp.einsum(
        f"{left},{right}->{result}",
        a,
        b,
        precision=form.precision,
        preferred_element_type=form.dtype,
    )
    return wide.astype(form.dtype)


def _on_gpu(a: jax.Array, b: jax.Array, *, form: Form) -> jax.Array:
    if 0 in (a.size, b.size):
        return jnp.zeros(form.result_shape(a.shape, b.shape), form.dtype)
    if reason := why_no_kernel([a, b], form.dtype):
        _routes.report_fallback("jax_ext.matmul", reason)
        return _with_lax(a, b, form=form)
    return matmul_kernel.multiply(a, b, form)


ad.defbilinear(matmul_p, _cotangent_of_a, cotangent_of_b)
batching.primitive_batchers[matmul_p] = _batch
mlir.register_lowering(matmul_p, mlir.lower_fun(_with_lax, multiple_results=False))
mlir.register_lowering(matmul_p, mlir.lower_fun(_on_gpu, multiple_results=False), platform="cuda")
