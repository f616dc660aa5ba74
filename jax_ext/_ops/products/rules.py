"""The rules that the products' primitives have in common."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jax_ext import _compat, _routes, _types
from jax_ext._ops.products import batches as batched
from jax_ext._ops.products.batches import Batch, Batches
from jax_ext._ops.products.operands import at_least_float32
from jax_ext._ops.rules import Results, new_primitive, with_context
from jax_ext._ops.sharding import auto, explicit
from jax_ext._ops.sharding.splits import Shard, Subscripts
from jax_ext._routes import Route


def product_primitive(
    operation: str,
    *,
    subscripts: Callable[..., Subscripts],
    results: Callable[..., Sequence[jax.ShapeDtypeStruct]],
    with_lax: Callable[..., Results],
    why_unsupported: Callable[..., str | None],
    with_kernel: Callable[..., Results],
    on_shard: Callable[..., Results] | None = None,
) -> Primitive:
    """A primitive with the parameters `form`, `batches`, and `sharding` for an Explicit mesh.

    Each function takes one element's operands and `form`. `on_shard` is for a product that is not
    just the same product of its shards. It takes a device's `Shard`, a function that binds the
    primitive and adds up its results, the operands, `form` and `batches`.
    """

    def result_types(*operands: Any, form: Any, batches: Batches, sharding: Any) -> list[Any]:
        types = [
            _types.result_type(operands, (*batched.result_sides(batches), *x.shape), x.dtype)
            for x in results(*batched.elements(operands, batches), form=form)
        ]
        return types if sharding is None else [x.update(sharding=sharding) for x in types]

    def letters_of(operands: Sequence[Any], form: Any, batches: Batches) -> Subscripts:
        element = batched.elements(operands, batches)
        return batched.with_letters(subscripts(*element, form=form), batches)

    def on_shards(form: Any, batches: Batches, shard: Shard | None, operands: Results) -> Results:
        batches = batched.on_shard(batches, shard) if shard else batches

        def bind(*operands: jax.Array, form: Any) -> Results:
            total, dtype = shard and shard.total, form.dtype
            if total and _has_cotangent(operands):  # As lax, which widens the other operand.
                form = form._replace(dtype=at_least_float32(dtype))
            operands = tuple(_types.vary_alike(operands))
            partial = primitive.bind(*operands, form=form, batches=batches, sharding=None)
            return [total(x).astype(dtype) for x in partial] if total else partial

        if shard and on_shard:
            return on_shard(shard, bind, *operands, form=form, batches=batches)
        return bind(*operands, form=form)

    def over_explicit_axes(*operands: jax.Array, sharding: Any, **params: Any) -> Results:
        result, *_ = result_types(*map(jax.typeof, operands), sharding=sharding, **params)
        local = functools.partial(on_shards, params["form"], params["batches"])
        return explicit.over_shards(local, letters_of(operands, **params), operands, result)

    def lower(
        ctx: mlir.LoweringRuleContext,
        *operands: jax.Array,
        form: Any,
        batches: Batches,
        sharding: Any,
    ) -> Results:
        if not all(x.size for x in operands):
            _routes.note_no_work(operation, operands)
            return [
                jnp.zeros(x.shape, x.dtype, out_sharding=explicit.sharding_of(x))
                for x in ctx.avals_out
            ]
        mesh = explicit.mesh_around([*ctx.avals_in, *ctx.avals_out])
        if mesh.explicit_axes:
            return over_explicit_axes(*operands, form=form, batches=batches, sharding=sharding)

        letters, element = letters_of(operands, form, batches), batched.elements(operands, batches)
        platform = (ctx.platforms or ctx.module_context.platforms)[0]
        is_auto = platform in auto.PLATFORMS and auto.may_split(letters, ctx, mesh)
        reason = why_unsupported(*element, form=form) if platform == "cuda" else None
        if is_auto and (why_not := auto.why_not(ctx, mesh)):
            reason, is_auto = reason or why_not, False
        identity = f"{operation} {form} {batches}"
        if reason:
            _routes.report_fallback(operation, element, reason)
            # XLA splits a dense product by itself, but would add up each group's on its own.
            is_auto &= "s" in letters.whole
        elif is_auto:
            _routes.note_route(
                operation,
                element,
                Route.KERNEL,
                "its tiles follow from the shards that XLA chooses while it compiles",
                is_final=False,
                partitioned_as=(identity, tuple(x.shape for x in operands)),
            )
        elif platform == "cuda":
            _routes.note_route(
                operation, element, Route.KERNEL, "it takes these operands on this GPU"
            )
        if is_auto:
            local = functools.partial(on_shards, form, batches)
            return auto.over_shards(local, letters, operands, ctx.avals_out, identity, platform)

        compute, dtype = with_lax if reason or platform != "cuda" else with_kernel, form.dtype
        if any(batch.is_summed for batch in batches):
            form = form._replace(dtype=at_least_float32(dtype))
        found = batched.loop(functools.partial(compute, form=form), operands, batches)
        return [x.astype(dtype) for x in found]

    primitive = new_primitive(operation, result_types)
    _compat.expand_unreduced(primitive, over_explicit_axes)
    batching.primitive_batchers[primitive] = functools.partial(add_batch, primitive)
    for platform in (None, "cuda"):  # Apart, for a program that is lowered for several.
        mlir.register_lowering(primitive, with_context(lower), platform=platform)
    return primitive


def _has_cotangent(operands: Sequence[jax.Array]) -> bool:
    """Of another dtype than the operand beside it. An 8-bit product's second has its scales."""
    return operands[0].dtype != operands[1].dtype and operands[0].dtype.itemsize > 1


def add_batch(
    primitive: Primitive,
    operands: Sequence[jax.Array],
    dims: Sequence[int | None],
    *,
    form: Any,
    batches: Batches,
    sharding: Any,
) -> tuple[Results, list[int]]:
    mapped = {at: jnp.moveaxis(operands[at], d, 0) for at, d in enumerate(dims) if d is not None}
    batch = Batch(len(next(iter(mapped.values()))), frozenset(mapped))
    results = primitive.bind(
        *(mapped.get(at, x) for at, x in enumerate(operands)),
        form=form,
        batches=(batch, *batches),
        sharding=explicit.with_batch(sharding, operands, dims),
    )
    return results, [0] * len(results)


def bilinear_tangent(
    function: Callable[..., jax.Array], a: jax.Array, b: jax.Array, da: Any, db: Any
) -> Any:
    """None if both tangents are symbolic zeros."""
    pairs = [(x, y) for x, y in [(da, b), (a, db)] if ad.Zero not in (type(x), type(y))]
    terms = [function(*pair) for pair in pairs]
    return sum(terms[1:], terms[0]) if terms else None


def define_bilinear(
    primitive: Primitive, gradient: Callable[[bool, Any], tuple[bool, Any]]
) -> None:
    """For one result, and two operands that only integers may follow.

    The gradient of one operand is a product of the other and the cotangent, which keeps its dtype.
    `gradient(of_first, form)` says whether the cotangent comes first in that, and gives its form.
    """

    def jvp(primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> tuple[Any, Any]:
        a, b, *integers = primals

        def product(*pair: jax.Array) -> jax.Array:
            return primitive.bind(*_types.vary_alike([*pair, *integers]), **params)[0]

        result, tangent = product(a, b), bilinear_tangent(product, a, b, *tangents[:2])
        return [result], [
            ad.Zero(jax.typeof(result).to_tangent_aval()) if tangent is None else tangent
        ]

    def transpose(
        cotangents: Sequence[Any], *operands: Any, form: Any, batches: Batches, sharding: Any
    ) -> list[Any]:
        gradients: list[Any] = [None] * len(operands)
        if type(cotangents[0]) is not ad.Zero:
            at = 0 if ad.is_undefined_primal(operands[0]) else 1
            comes_first, form = gradient(at == 0, form._replace(dtype=operands[at].aval.dtype))
            pair = [cotangents[0], operands[1 - at]][:: 1 if comes_first else -1]
            (gradients[at],) = primitive.bind(
                *_types.vary_alike([*pair, *operands[2:]]),
                form=form,
                batches=batched.transposed(batches, at, comes_first),
                sharding=explicit.sharding_of(operands[at].aval),
            )
        return gradients

    ad.primitive_jvps[primitive] = jvp
    ad.primitive_transposes[primitive] = transpose
