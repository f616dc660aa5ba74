"""The primitive of `rms_norm`, which runs either of its passes, and its rules."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import reshard

from jax_ext._base.mesh_types import vary_alike
from jax_ext._dispatch.op import define_op
from jax_ext._dispatch.primitives import Results, jvp_through
from jax_ext._dispatch.residuals import named
from jax_ext._dispatch.sharding.batches import Batches, mapped_over, with_more_tokens
from jax_ext._dispatch.sharding.explicit import sharding_of
from jax_ext._dispatch.sharding.rule import Sharding
from jax_ext._ops.fp8.formats import E4M3, OF_ROWS, scales_shape
from jax_ext._ops.rms_norm.launch import why_unsupported, with_kernel
from jax_ext._ops.rms_norm.reference import NormParams, with_lax


def bind_norm(*operands: jax.Array, params: NormParams) -> Results:
    return norm_p.bind(*vary_alike(operands), params=params, batches=(), sharding=None)


def _results(x: Any, weight: Any, *rest: Any, params: NormParams) -> Any:
    if params.is_backward:
        return [x, weight]
    sides = (x.shape, E4M3), (scales_shape(x.shape, OF_ROWS), np.float32)
    return params.forward_results(x, rest, [jax.ShapeDtypeStruct(*y) for y in sides])


def _rule(_: Any, __: Any, *rest: Any, params: NormParams) -> str:
    rows, others = "... _", ["... _"] * len(rest)
    forward = params.forward_results(rows, others, [rows] * 2)
    results = [rows, "_ +..."] if params.is_backward else forward
    return f"{', '.join([rows, '_', *others])} -> {', '.join(results)}"


def _batch(
    operands: Results, dims: Sequence[int | None], *, params: NormParams, **static: Any
) -> Any:
    if params.is_backward or static["batches"]:
        return None
    has_tokens = [at != 1 for at in range(len(operands))]
    return with_more_tokens(functools.partial(bind_norm, params=params), operands, dims, has_tokens)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _with_backward(params: NormParams, shardings: Any, *operands: jax.Array) -> Results:
    return bind_norm(*operands, params=params)


def _forward(params: NormParams, _: Any, x: jax.Array, weight: jax.Array, *residual: Any) -> Any:
    normed, *sums = bind_norm(x, weight, *residual, params=params)
    sums = named("jax_ext.rms_norm.residual", sums)
    return [normed, *sums], ([*sums, x][0], weight)


def _backward(params: NormParams, shardings: Any, saved: Results, cotangents: Results) -> Any:
    backward = params._replace(is_backward=True, specs=tuple(x and x.spec for x in shardings[:2]))
    rows, weight = bind_norm(*saved, *cotangents, params=backward)
    of_residual = (reshard(rows, x) if x else rows for x in shardings[2:])
    return rows.astype(cotangents[0].dtype), weight, *of_residual


_with_backward.defvjp(_forward, _backward)


def _jvp(
    primals: Results, tangents: Sequence[Any], *, params: NormParams, batches: Batches, **_: Any
) -> Any:
    if params.is_backward:
        raise TypeError("jax_ext.rms_norm has only first derivatives; for others, write it in JAX")

    def of_element(*operands: jax.Array) -> Results:
        return _with_backward(
            params, tuple(sharding_of(jax.typeof(x)) for x in operands), *operands
        )

    return jvp_through(mapped_over(batches, of_element), primals, tangents)


norm_p = define_op(
    "jax_ext.rms_norm",
    result_types=_results,
    reference=with_lax,
    why_unsupported=why_unsupported,
    launch=with_kernel,
    jvp=_jvp,
    batch=_batch,
    sharding=Sharding(_rule, is_gemm=False, is_heavy=True, specs=lambda params: params.specs),
)
