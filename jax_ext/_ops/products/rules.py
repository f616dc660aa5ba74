"""The rules that the grouped products' primitives have in common."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, xla

from jax_ext import _routes, _types
from jax_ext._primitive import bind_each


def product_primitive(
    operation: str,
    *,
    results: Callable[..., Sequence[jax.ShapeDtypeStruct]],
    with_lax: Callable[..., Sequence[jax.Array]],
    why_unsupported: Callable[..., str | None],
    with_kernel: Callable[..., Sequence[jax.Array]],
) -> Primitive:
    """A primitive with a list of results. Each function takes its operands and parameters."""
    primitive = Primitive(operation.replace(".", "_"))
    primitive.multiple_results = True
    primitive.def_impl(functools.partial(xla.apply_primitive, primitive))

    @primitive.def_abstract_eval
    def result_types(*operands: Any, **params: Any) -> list[Any]:
        return [
            _types.result_type(operands, x.shape, x.dtype) for x in results(*operands, **params)
        ]

    def default(*operands: jax.Array, **params: Any) -> Sequence[jax.Array]:
        if any(x.size == 0 for x in operands):
            return [jnp.zeros(x.shape, x.dtype) for x in results(*operands, **params)]
        return with_lax(*operands, **params)

    def on_gpu(*operands: jax.Array, **params: Any) -> Sequence[jax.Array]:
        if all(x.size for x in operands):
            if not (reason := why_unsupported(*operands, **params)):
                return with_kernel(*operands, **params)
            _routes.report_fallback(operation, reason)
        return default(*operands, **params)

    batching.primitive_batchers[primitive] = functools.partial(bind_each, primitive)
    mlir.register_lowering(primitive, mlir.lower_fun(default))
    mlir.register_lowering(primitive, mlir.lower_fun(on_gpu), platform="cuda")
    return primitive


def bilinear_tangent(
    function: Callable[..., jax.Array], a: jax.Array, b: jax.Array, da: Any, db: Any
) -> Any:
    """None if both tangents are symbolic zeros."""
    pairs = [(x, y) for x, y in [(da, b), (a, db)] if ad.Zero not in (type(x), type(y))]
    terms = [function(*pair) for pair in pairs]
    return sum(terms[1:], terms[0]) if terms else None
