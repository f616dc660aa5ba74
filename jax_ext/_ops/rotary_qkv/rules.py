"""The primitive of `rotary_qkv`, which runs either of its passes, and its rules."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
from jax.interpreters import ad

from jax_ext._base.mesh_types import vary_alike
from jax_ext._dispatch.op import define_op
from jax_ext._dispatch.primitives import Results, jvp_through
from jax_ext._dispatch.sharding.batches import Batches, mapped_over, with_more_tokens
from jax_ext._dispatch.sharding.explicit import specs_of
from jax_ext._dispatch.sharding.rule import Sharding
from jax_ext._ops.rotary_qkv.launch import why_unsupported, with_kernel
from jax_ext._ops.rotary_qkv.reference import RotaryParams, with_lax


def bind_rotary(*operands: jax.Array, params: RotaryParams) -> Results:
    return rotary_p.bind(*vary_alike(operands), params=params, batches=(), sharding=None)


def _results(*operands: Any, params: RotaryParams) -> Any:
    heads, positions, _, weights = params.apart(operands)
    total, (*_, size) = sum(x.shape[-2] for x in heads[:3]), heads[0].shape
    counts, more = ([total], weights) if params.is_backward else (params.counts(total), [])
    types = (jax.ShapeDtypeStruct((*positions.shape, n, size), heads[0].dtype) for n in counts)
    return [*types, *more]


def _rule(*operands: Any, params: RotaryParams) -> str:
    heads, weights = ["... _ _"], ["_ _"] * params.has_norms
    given = [*heads * len(params.apart(operands)[0]), "...", "_", *weights]
    made = heads + [f"{x} +..." for x in weights] if params.is_backward else heads * 3
    return f"{', '.join(given)} -> {', '.join(made)}"


def _batch(
    operands: Results, dims: Sequence[int | None], *, params: RotaryParams, **static: Any
) -> Any:
    if (params.is_backward and params.has_norms) or static["batches"]:
        return None
    has_tokens = [at <= len(params.apart(operands)[0]) for at in range(len(operands))]
    bind = functools.partial(bind_rotary, params=params)
    return with_more_tokens(bind, operands, dims, has_tokens)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _with_backward(params: RotaryParams, specs: Any, *operands: jax.Array) -> Results:
    return bind_rotary(*operands, params=params)


def _forward(params: RotaryParams, _: Any, qkv: jax.Array, *rest: jax.Array) -> Any:
    return bind_rotary(qkv, *rest, params=params), [qkv] * params.has_norms + [*rest]


def _backward(params: RotaryParams, specs: Any, saved: Results, cotangents: Results) -> Any:
    backward = params._replace(is_backward=True, specs=specs)
    of_qkv, *of_weights = bind_rotary(*cotangents, *saved, params=backward)
    return of_qkv, None, None, *of_weights


_with_backward.defvjp(_forward, _backward)


def _jvp(
    primals: Results, tangents: Sequence[Any], *, params: RotaryParams, batches: Batches, **_: Any
) -> Any:
    if params.is_backward or type(tangents[2]) is not ad.Zero:
        raise TypeError(
            "jax_ext.rotary_qkv has only first derivatives, and none for its frequencies; pass "
            "those through lax.stop_gradient, or write the rotation in JAX"
        )

    def of_element(qkv: jax.Array, *rest: jax.Array) -> Results:
        return _with_backward(params, specs_of([qkv, *rest[2:]]), qkv, *rest)

    return jvp_through(mapped_over(batches, of_element), primals, tangents)


rotary_p = define_op(
    "jax_ext.rotary_qkv",
    result_types=_results,
    reference=with_lax,
    why_unsupported=why_unsupported,
    launch=with_kernel,
    jvp=_jvp,
    batch=_batch,
    sharding=Sharding(_rule, is_gemm=False, is_heavy=True, specs=lambda params: params.specs),
)
