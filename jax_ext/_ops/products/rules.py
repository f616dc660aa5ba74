"""The rules that the products' primitives have in common."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jax_ext import _compat, _routes, _types
from jax_ext._ops.rules import Results, new_primitive, with_context
from jax_ext._ops.sharding import auto, explicit
from jax_ext._ops.sharding.splits import Subscripts, Total
from jax_ext._primitive import bind_each
from jax_ext._routes import Route


def product_primitive(
    operation: str,
    *,
    subscripts: Callable[..., Subscripts],
    results: Callable[..., Sequence[jax.ShapeDtypeStruct]],
    with_lax: Callable[..., Results],
    why_unsupported: Callable[..., str | None],
    with_kernel: Callable[..., Results],
    with_total: Callable[..., Results] | None = None,
) -> Primitive:
    """A primitive with the parameters `form`, and `sharding` for its results on an Explicit mesh.

    Each function takes the operands and `form`. `with_total` first takes a function that adds over
    the devices, and is for results that are not linear in a split contraction.
    """

    def result_types(*operands: Any, form: Any, sharding: Any) -> list[Any]:
        types = [
            _types.result_type(operands, x.shape, x.dtype) for x in results(*operands, form=form)
        ]
        return types if sharding is None else [x.update(sharding=sharding) for x in types]

    def on_shards(form: Any, total: Total | None, shards: Results) -> Results:
        if total and with_total:
            return with_total(total, *shards, form=form)
        partial = primitive.bind(*_types.vary_alike(shards), form=form, sharding=None)
        return [total(x) for x in partial] if total else partial

    def over_explicit_axes(*operands: jax.Array, form: Any, sharding: Any) -> Results:
        result, *_ = result_types(*map(jax.typeof, operands), form=form, sharding=sharding)
        letters, local = subscripts(*operands, form=form), functools.partial(on_shards, form)
        return explicit.over_shards(local, letters, operands, result)

    def lower(
        ctx: mlir.LoweringRuleContext, *operands: jax.Array, form: Any, sharding: Any
    ) -> Results:
        if not all(x.size for x in operands):
            _routes.note_no_work(operation, operands)
            return [
                jnp.zeros(x.shape, x.dtype, out_sharding=explicit.sharding_of(x))
                for x in ctx.avals_out
            ]
        mesh = explicit.mesh_around([*ctx.avals_in, *ctx.avals_out])
        if mesh.explicit_axes:
            return over_explicit_axes(*operands, form=form, sharding=sharding)

        letters, local = subscripts(*operands, form=form), functools.partial(on_shards, form)
        platform = (ctx.platforms or ctx.module_context.platforms)[0]
        is_auto = platform in auto.PLATFORMS and auto.may_split(letters, ctx, mesh)
        reason = why_unsupported(*operands, form=form) if platform == "cuda" else None
        if reason := reason or (auto.why_not(ctx, mesh) if is_auto else None):
            _routes.report_fallback(operation, operands, reason)
            return with_lax(*operands, form=form)
        if is_auto:
            reason = "its tiles follow from the shards that XLA chooses while it compiles"
            _routes.note_route(operation, operands, Route.KERNEL, reason, is_final=False)
            identity = f"{operation} {form}"
            return auto.over_shards(local, letters, operands, ctx.avals_out, identity, platform)
        if platform != "cuda":
            return with_lax(*operands, form=form)
        _routes.note_route(operation, operands, Route.KERNEL, "it takes these operands on this GPU")
        return with_kernel(*operands, form=form)

    primitive = new_primitive(operation, result_types)
    _compat.expand_unreduced(primitive, over_explicit_axes)
    batching.primitive_batchers[primitive] = functools.partial(bind_each, primitive)
    for platform in (None, "cuda"):  # Apart, for a program that is lowered for several.
        mlir.register_lowering(primitive, with_context(lower), platform=platform)
    return primitive


def bilinear_tangent(
    function: Callable[..., jax.Array], a: jax.Array, b: jax.Array, da: Any, db: Any
) -> Any:
    """None if both tangents are symbolic zeros."""
    pairs = [(x, y) for x, y in [(da, b), (a, db)] if ad.Zero not in (type(x), type(y))]
    terms = [function(*pair) for pair in pairs]
    return sum(terms[1:], terms[0]) if terms else None


def define_bilinear(primitive: Primitive, gradient: Callable[..., jax.Array]) -> None:
    """For one result, and two operands that only integers may follow.

    `gradient(of_a, cotangent, other, *integers, form, sharding)` is that of the first operand if
    `of_a`, and else of the second.
    """

    def jvp(primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> tuple[Any, Any]:
        a, b, *integers = primals

        def product(*pair: jax.Array) -> jax.Array:
            return primitive.bind(*_types.vary_alike([*pair, *integers]), **params)[0]

        result, tangent = product(a, b), bilinear_tangent(product, a, b, *tangents[:2])
        return [result], [
            ad.Zero(jax.typeof(result).to_tangent_aval()) if tangent is None else tangent
        ]

    def transpose(cotangents: Sequence[Any], *operands: Any, form: Any, **_: Any) -> list[Any]:
        gradients: list[Any] = [None] * len(operands)
        if type(cotangents[0]) is not ad.Zero:
            at = 0 if ad.is_undefined_primal(operands[0]) else 1
            other, sharding = operands[1 - at], explicit.sharding_of(operands[at].aval)
            cotangent = cotangents[0].astype(other.dtype)
            gradients[at] = gradient(
                at == 0, cotangent, other, *operands[2:], form=form, sharding=sharding
            )
        return gradients

    ad.primitive_jvps[primitive] = jvp
    ad.primitive_transposes[primitive] = transpose
