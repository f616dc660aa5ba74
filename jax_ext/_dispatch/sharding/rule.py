"""How an operation takes sharded arrays outside `shard_map`."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import mlir
from jax.sharding import PartitionSpec

from jax_ext._base.mesh_types import is_partitioned, result_type, vary_alike
from jax_ext._base.numerics import at_least_float32
from jax_ext._dispatch.primitives import Results, platform_of
from jax_ext._dispatch.sharding import auto, explicit, notation
from jax_ext._dispatch.sharding import batches as batched
from jax_ext._dispatch.sharding.batches import Batch, Batches, Fold
from jax_ext._dispatch.sharding.notation import Subscripts
from jax_ext._dispatch.sharding.splits import Shard, Work


class Sharding(NamedTuple):
    """The primitive then has three static parameters.

    They are `params`; `batches`, at first empty; and the first result's `sharding` on an Explicit
    mesh, or None to follow the operands. The operation's functions see one element's operands, and
    `params` alone.
    """

    rule: Callable[..., str]  # As `jax_ext.kernel` takes it.
    # For an operation that is not just the same one on its shards. It takes a device's `Shard`, a
    # function that binds the primitive and adds up its results, the operands, `params`, `batches`.
    on_shard: Callable[..., Results] | None = None
    # A GEMM gives zeros for empty operands, and takes padded ones. Its `params` has a `dtype`.
    is_gemm: bool = True
    groups_at: int | None = None  # The position of its groups' sizes, in a call that has them.
    sums: int | None = None  # The arrays to add up for a split contraction, if not its results.
    is_heavy: bool = False  # As in `Work`. It too gives zeros for empty operands.
    # From the rule's `Subscripts`, the operands and `params`: further letters to keep whole.
    also_whole: Callable[..., str] = lambda *_, params: ""
    can_launch: Callable[..., bool] = lambda *_, params: True  # On a whole batch.
    # For code outside this package: a hash of it, from all types it may meet and `params`.
    digest: Callable[..., str] | None = None
    # From `params`: for each result of an element, None or how it lies on an Explicit mesh.
    specs: Callable[[Any], Sequence[PartitionSpec | None]] = lambda _: ()

    def has_work(self, operands: Sequence[Any], results: Sequence[Any]) -> bool:
        multiplies = self.is_gemm or self.is_heavy
        return any(x.size for x in results) and (not multiplies or all(x.size for x in operands))

    def subscripts(self, element: Sequence[Any], params: Any) -> Subscripts:
        rule = self.rule(*element, params=params)
        found = notation.parse(rule, tuple(x.ndim for x in element))
        return found._replace(whole=found.whole + self.also_whole(found, *element, params=params))

    def result_types(
        self, of_element: Any, *operands: Any, params: Any, batches: Batches, sharding: Any
    ) -> list[Any]:
        types = [
            result_type(operands, (*batched.result_sides(batches), *x.shape), x.dtype)
            for x in of_element(*batched.elements(operands, batches), params=params)
        ]
        specs = self.specs(params) or [None] * len(types)
        if sharding is None and not any(specs) and not any(map(is_partitioned, operands)):
            return types
        subscripts = self._work(operands, params, batches).subscripts
        if sharding is not None:
            first = types[0].update(sharding=sharding)
            following = subscripts._replace(operands=subscripts.results[:1])
            return [first, *explicit.like_operands(following, [first], types)[1:]]
        return [
            *map(explicit.ending_in, specs, explicit.like_operands(subscripts, operands, types))
        ]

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

        platform, devices = platform_of(ctx), auto.device_count(ctx, mesh)
        is_auto = platform in auto.PLATFORMS and devices > 1 and all(x.size for x in operands)
        is_auto = is_auto and bool(self._work(operands, params, batches).subscripts.divisible)
        why_not = auto.why_not(ctx, mesh) if is_auto else None
        identity = f"{primitive} {params} {batches}"
        if is_auto and self.digest:
            launches = self._launches(operands, params, batches, devices)
            identity += f" {self.digest(launches, params=params)}"
        key = (identity, tuple(x.shape for x in operands)) if is_auto else None
        element = batched.elements(operands, batches)
        compute, fell_back = choose(ctx, element, {"params": params}, why_not, key)
        # XLA splits lax's dense product by itself, but would add up each group's on its own.
        if is_auto and not why_not and (not fell_back or self._has_groups(operands)):
            local = functools.partial(self._on_shards, primitive, params, batches)
            work = self._work(operands, params, batches)
            return auto.over_shards(local, work, operands, ctx.avals_out, identity, platform)

        if any(batch.is_summed for batch in batches):
            params = params._replace(dtype=at_least_float32(params.dtype))
        # Where XLA has yet to split the arrays, merging their dimensions would gather them.
        fold = Fold() if devices > 1 else self._fold(element, params, batches)
        launch = functools.partial(fold.run, functools.partial(compute, params=params))
        found = batched.loop(launch, operands, batches[: len(batches) - len(fold.batches)])
        return [x.astype(aval.dtype) for x, aval in zip(found, ctx.avals_out, strict=True)]

    def over_explicit_axes(
        self, primitive: Primitive, *operands: jax.Array, sharding: Any, **static: Any
    ) -> Results:
        types, _ = primitive.abstract_eval(*map(jax.typeof, operands), sharding=sharding, **static)
        local = functools.partial(self._on_shards, primitive, static["params"], static["batches"])
        return explicit.over_shards(local, self._work(operands, **static), operands, types)

    def _has_groups(self, operands: Sequence[Any]) -> bool:
        return self.groups_at is not None and len(operands) > self.groups_at

    def _work(self, operands: Sequence[Any], params: Any, batches: Batches) -> Work:
        subscripts = self.subscripts(batched.elements(operands, batches), params)
        sums = self.sums / len(subscripts.results) if self.sums else 1
        return Work(batched.with_letters(subscripts, batches), self.is_gemm, sums, self.is_heavy)

    def _fold(self, element: Sequence[Any], params: Any, batches: Batches) -> Fold:
        if not batches or self._has_groups(element):  # A row's group follows from its position.
            return Fold()
        fold = batched.longest_fold(self.subscripts(element, params), batches)
        return fold if self.can_launch(*fold.types(element), params=params) else Fold()

    def _launches(
        self, operands: Sequence[Any], params: Any, batches: Batches, devices: int
    ) -> Iterator[list[jax.ShapeDtypeStruct]]:
        """The operands of a launch, for each way in which so many devices may divide the work."""
        subscripts = self._work(operands, params, batches).subscripts
        pairs = [*zip(subscripts.operands, operands, strict=True)]
        divisions: list[dict[str, int]] = [{}]
        for letter in subscripts.divisible:
            sides = [x.shape[letters.index(letter)] for letters, x in pairs if letter in letters]
            divisions = [
                parts | {letter: count}
                for parts in divisions
                for count in _divisors(math.gcd(devices // math.prod(parts.values()), *sides))
            ]
        for parts in divisions:
            shards = [
                jax.ShapeDtypeStruct(
                    [n // parts.get(y, 1) for y, n in zip(letters, x.shape, strict=True)], x.dtype
                )
                for letters, x in pairs
            ]
            element = batched.elements(shards, batches)
            yield self._fold(element, params, batched.on_shard(batches, parts)).types(element)

    def _on_shards(
        self, primitive: Primitive, params: Any, batches: Batches, shard: Shard | None, arrays: Any
    ) -> Results:
        batches = batched.on_shard(batches, shard.parts) if shard else batches

        def bind(*operands: jax.Array, params: Any) -> Results:
            total, wide = shard and shard.total, params
            if total and self.is_gemm and _has_cotangent(operands):
                # As lax, which widens the other operand.
                wide = params._replace(dtype=at_least_float32(params.dtype))
            parts = primitive.bind(
                *vary_alike(operands), params=wide, batches=batches, sharding=None
            )
            totals = [total(x, at) for at, x in enumerate(parts)] if total else parts
            return totals if wide is params else [x.astype(params.dtype) for x in totals]

        if shard and self.on_shard:
            return self.on_shard(shard, bind, *arrays, params=params, batches=batches)
        return bind(*arrays, params=params)


def _divisors(number: int) -> list[int]:
    return [x for x in range(1, number + 1) if number % x == 0]


def _has_cotangent(operands: Results) -> bool:
    """Of another dtype than the operand beside it. An 8-bit product's second has its scales."""
    return operands[0].dtype != operands[1].dtype and operands[0].dtype.itemsize > 1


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
