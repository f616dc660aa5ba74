"""How an operation takes sharded arrays outside `shard_map`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import mlir

from jax_ext._base.mesh_types import result_type, vary_alike
from jax_ext._base.numerics import at_least_float32
from jax_ext._dispatch.primitives import Results, platform_of
from jax_ext._dispatch.sharding import auto, explicit
from jax_ext._dispatch.sharding import batches as batched
from jax_ext._dispatch.sharding.batches import Batch, Batches
from jax_ext._dispatch.sharding.splits import Shard, Subscripts


class Sharding(NamedTuple):
    """The primitive then has three static parameters.

    They are `params`, a named tuple with the results' `dtype`; `batches`, at first empty; and the
    results' `sharding` on an Explicit mesh. The operation's functions see one element's operands,
    and `params` alone.
    """

    subscripts: Callable[..., Subscripts]
    # For an operation that is not just the same one on its shards. It takes a device's `Shard`, a
    # function that binds the primitive and adds up its results, the operands, `params`, `batches`.
    on_shard: Callable[..., Results] | None = None

    def lower(
        self,
        primitive: Primitive,
        choose: Callable[..., tuple[Callable[..., Results], bool]],
        ctx: mlir.LoweringRuleContext,
        *operands: jax.Array,
        params: Any,
        batches: Batches,
        sharding: Any,
    ) -> Results:
        mesh = explicit.mesh_around([*ctx.avals_in, *ctx.avals_out])
        if mesh.explicit_axes:
            static = {"params": params, "batches": batches, "sharding": sharding}
            return self.over_explicit_axes(primitive, *operands, **static)

        letters, platform = self._letters(operands, params, batches), platform_of(ctx)
        is_auto = platform in auto.PLATFORMS and auto.may_split(letters, ctx, mesh)
        why_not = auto.why_not(ctx, mesh) if is_auto else None
        identity = f"{primitive} {params} {batches}"
        key = (identity, tuple(x.shape for x in operands)) if is_auto else None
        element = batched.elements(operands, batches)
        compute, fell_back = choose(ctx, element, {"params": params}, why_not, key)
        # XLA splits lax's dense product by itself, but would add up each group's on its own.
        if is_auto and not why_not and (not fell_back or "s" in letters.whole):
            local = functools.partial(self._on_shards, primitive, params, batches)
            return auto.over_shards(local, letters, operands, ctx.avals_out, identity, platform)

        dtype = params.dtype
        if any(batch.is_summed for batch in batches):
            params = params._replace(dtype=at_least_float32(dtype))
        found = batched.loop(functools.partial(compute, params=params), operands, batches)
        return [x.astype(dtype) for x in found]

    def over_explicit_axes(
        self, primitive: Primitive, *operands: jax.Array, sharding: Any, **static: Any
    ) -> Results:
        types, _ = primitive.abstract_eval(*map(jax.typeof, operands), sharding=sharding, **static)
        local = functools.partial(self._on_shards, primitive, static["params"], static["batches"])
        return explicit.over_shards(local, self._letters(operands, **static), operands, types[0])

    def _letters(self, operands: Sequence[Any], params: Any, batches: Batches) -> Subscripts:
        element = batched.elements(operands, batches)
        return batched.with_letters(self.subscripts(*element, params=params), batches)

    def _on_shards(
        self, primitive: Primitive, params: Any, batches: Batches, shard: Shard | None, arrays: Any
    ) -> Results:
        batches = batched.on_shard(batches, shard) if shard else batches

        def bind(*operands: jax.Array, params: Any) -> Results:
            total, dtype = shard and shard.total, params.dtype
            if total and _has_cotangent(operands):  # As lax, which widens the other operand.
                params = params._replace(dtype=at_least_float32(dtype))
            parts = primitive.bind(
                *vary_alike(operands), params=params, batches=batches, sharding=None
            )
            return [total(x).astype(dtype) for x in parts] if total else parts

        if shard and self.on_shard:
            return self.on_shard(shard, bind, *arrays, params=params, batches=batches)
        return bind(*arrays, params=params)


def _has_cotangent(operands: Results) -> bool:
    """Of another dtype than the operand beside it. An 8-bit product's second has its scales."""
    return operands[0].dtype != operands[1].dtype and operands[0].dtype.itemsize > 1


def batched_types(
    of_element: Callable[..., Any], *operands: Any, params: Any, batches: Batches, sharding: Any
) -> list[Any]:
    types = [
        result_type(operands, (*batched.result_sides(batches), *x.shape), x.dtype)
        for x in of_element(*batched.elements(operands, batches), params=params)
    ]
    return types if sharding is None else [x.update(sharding=sharding) for x in types]


def add_batch(
    primitive: Primitive, operands: Results, dims: Sequence[int | None], **static: Any
) -> tuple[Results, list[int]]:
    mapped = {at: jnp.moveaxis(operands[at], d, 0) for at, d in enumerate(dims) if d is not None}
    batch = Batch(len(next(iter(mapped.values()))), frozenset(mapped))
    results = primitive.bind(
        *(mapped.get(at, x) for at, x in enumerate(operands)),
        params=static["params"],
        batches=(batch, *static["batches"]),
        sharding=explicit.with_batch(static["sharding"], operands, dims),
    )
    return results, [0] * len(results)
