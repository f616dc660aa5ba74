"""The rules that the grouped products' primitives have in common."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir, xla

from jax_ext import _routes, _types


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

    def batch(
        operands: Sequence[jax.Array], dims: Sequence[int | None], **params: Any
    ) -> tuple[list[jax.Array], list[int]]:
        mapped = {
            at: jnp.moveaxis(operands[at], d, 0) for at, d in enumerate(dims) if d is not None
        }

        def one(element: dict[int, jax.Array]) -> list[jax.Array]:
            return primitive.bind(*(element.get(at, x) for at, x in enumerate(operands)), **params)

        stacked = lax.map(one, mapped)
        return stacked, [0] * len(stacked)

    batching.primitive_batchers[primitive] = batch
    mlir.register_lowering(primitive, mlir.lower_fun(default))
    mlir.register_lowering(primitive, mlir.lower_fun(on_gpu), platform="cuda")
    return primitive
