"""`define_op`, which makes the JAX primitive of every operation, and of users' kernels too."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jax_ext._base import compat
from jax_ext._base.devices import why_not_hopper
from jax_ext._base.mesh_types import check_unsplit, varying_over
from jax_ext._dispatch import flops, topology
from jax_ext._dispatch.origins import Origin, with_origins
from jax_ext._dispatch.primitives import Results, new_primitive, platform_of, with_context
from jax_ext._dispatch.route import Route, Way, choose_route, record_route
from jax_ext._dispatch.sharding.explicit import sharding_of
from jax_ext._dispatch.sharding.rule import Sharding, add_batch
from jax_ext._dispatch.team import Team

_NO_WORK = "there is nothing to compute or to send"


def define_op(
    name: str,
    *,
    result_types: Callable[..., Sequence[Any]],
    reference: Callable[..., Results],
    launch: Callable[..., Results],
    why_unsupported: Callable[..., str | None],
    fallback: Route = Route.LAX,
    needs_hopper: bool = True,
    has_work: Callable[..., bool] = lambda *_, **__: True,
    without_work: Callable[..., Results] | None = None,
    jvp: Callable[..., Any] | None = None,
    transpose: Callable[..., Any] | None = None,
    batch: Callable[..., Any] = lambda *_, **__: None,
    sharding: Sharding | None = None,
    rewrite: Callable[..., tuple[Results, Any]] | None = None,
    team: Callable[..., Team | None] = lambda **_: None,
    out_of_reach: Route = Route.SEPARATE,
    across_hosts: Callable[..., Way] | None = None,
    title: Callable[..., str] | None = None,
) -> Primitive:
    """A primitive with a list of results. Each function also takes its static parameters.

    Args:
      name: Of the operation.
      result_types: From the operands' types.
      reference: Computes the results without the kernel, on any platform.
      launch: Computes them with it.
      why_unsupported: From the operands' types, what keeps the kernel from taking them.
      fallback: What `reference` is to the user.
      needs_hopper: Other GPUs fall back.
      has_work: False for operands that leave a kernel nothing to do. `sharding` has its own.
      without_work: The results then, if not from `reference`.
      jvp: As JAX's rule. Without it, a derivative is an error.
      transpose: As JAX's rule.
      batch: As JAX's rule, or it returns None for a loop over the elements.
      sharding: Lets the operation take sharded arrays outside `shard_map`.
      rewrite: With `sharding`. From the operands' `Origin`s, the operands and `params`, the
        operands and `params` to lower in their place.
      team: The devices that run it together.
      out_of_reach: The route when those are known not to reach each other's memory.
      across_hosts: From their `Hosts` and the operands' types, if they have any.
      title: A call's name in messages, if not `name`.
    """
    title_of = title or (lambda **_: name)

    def choose(
        ctx: Any, types: Sequence[Any], static: Any, why_not: str | None = None, key: object = None
    ) -> tuple[Callable[..., Results], bool]:
        """What computes the results, and whether that is a fallback."""
        if platform_of(ctx) == "cuda":
            reason = why_not_hopper() if needs_hopper else None
            why_not = reason or why_unsupported(*types, **static) or why_not
        elif not why_not:
            return reference, False
        reach = None
        if peers := team(**static):
            mesh = topology.mesh_of(ctx)
            groups = peers._replica_groups(mesh)
            reach = out_of_reach, topology.why_out_of_reach(groups, mesh)
            # A fused operation's own limits do not matter there, as its parts are separate.
            hosts = (out_of_reach == fallback or not why_not) and topology.hosts_of(groups, mesh)
            if hosts and across_hosts:
                route, why_not, compute = across_hosts(hosts, *types, **static)
                if compute:
                    record_route(title_of(**static), types, route, why_not, route != Route.KERNEL)
                    return compute, False
        route = choose_route(title_of(**static), types, fallback, why_not, reach, key)
        if route in (Route.KERNEL, Route.NCCL):
            return flops.counted(primitive, launch), False
        return reference, True

    def lower(ctx: mlir.LoweringRuleContext, *operands: jax.Array, **static: Any) -> Results:
        if sharding and not sharding.has_work(operands, ctx.avals_out):
            record_route(title_of(**static), operands, Route.NONE, _NO_WORK)
            return [jnp.zeros(x.shape, x.dtype, out_sharding=sharding_of(x)) for x in ctx.avals_out]
        if sharding:
            return sharding.lower(primitive, choose, ctx, *operands, **static)
        if has_work(*operands, **static):
            return choose(ctx, ctx.avals_in, static)[0](*operands, **static)
        why = (Route.NONE, _NO_WORK) if without_work else (fallback, "there is nothing to fuse")
        record_route(title_of(**static), operands, *why)
        return (without_work or reference)(*operands, **static)

    def batch_rule(axis: Any, operands: Results, dims: Sequence[int | None], **static: Any) -> Any:
        if peers := team(**static):
            peers._check_not_hidden_by(axis.name)
        if all(dim is None for dim in dims):
            results = primitive.bind(*operands, **static)
            return results, [None] * len(results)
        if at_once := batch(operands, dims, **static):
            return at_once
        if sharding:
            return add_batch(primitive, operands, dims, **static)
        if peers and axis.spmd_name:
            # The loop maps every result, also one that no mapped operand affects.
            varying = frozenset().union(*(jax.typeof(x).mat.varying for x in operands))
            operands = [varying_over(x, varying.intersection(axis.spmd_name)) for x in operands]
        return _bind_each(primitive, operands, dims, **static)

    def rewritten(bind: Any, origins: Any, *operands: jax.Array, params: Any, **static: Any) -> Any:
        arrays, params = rewrite(origins, operands, params) if rewrite else (operands, params)
        return bind(*arrays, params=params, **static)

    def refuse_derivative(*_: object, **static: Any) -> None:
        raise TypeError(
            f"{title_of(**static)} has no derivative; "
            "give jax_ext.kernel a gradient, or use jax.custom_vjp"
        )

    types = functools.partial(sharding.result_types, result_types) if sharding else result_types
    # The GPU's rule stands apart, for a program that is lowered for several platforms.
    primitive = cached = new_primitive(name, types, with_context(lower), cuda=with_context(lower))
    if rewrite:
        rule = with_origins(lambda _, *given, **static: rewritten(cached.bind, *given, **static))
        primitive = new_primitive(name, types, rule, sees_sources=True)
    batching.fancy_primitive_batchers[primitive] = batch_rule
    ad.primitive_jvps[primitive] = jvp or refuse_derivative
    if transpose:
        ad.primitive_transposes[primitive] = transpose
    if sharding:
        expand = functools.partial(sharding.over_explicit_axes, primitive)
        compat.expand_unreduced(
            primitive, lambda *x, **static: rewritten(expand, [Origin()] * len(x), *x, **static)
        )
    return primitive


def define_unfused(name: str, reason: str) -> Callable[..., jax.Array]:
    """For a shard that cannot use the kernel. It tells of that, and returns its first operand.

    That takes a primitive, since a shard is traced for no platform, and only a GPU has a fallback.
    """
    primitive = define_op(
        name,
        result_types=lambda x, *_: [x],
        reference=lambda x, *_: [x],
        launch=lambda x, *_: [x],
        why_unsupported=lambda *_: reason,
        fallback=Route.SEPARATE,
        needs_hopper=False,
    )
    return lambda *operands: primitive.bind(*operands)[0]


def _bind_each(
    primitive: Primitive, operands: Results, dims: Sequence[int | None], **static: Any
) -> tuple[Results, list[int]]:
    mapped = {at: jnp.moveaxis(operands[at], d, 0) for at, d in enumerate(dims) if d is not None}
    for at, x in mapped.items():
        check_unsplit(f"under vmap, operand {at} of {primitive.name}", x, 0)

    def bind(element: dict[int, jax.Array]) -> Results:
        return primitive.bind(*(element.get(at, x) for at, x in enumerate(operands)), **static)

    results = lax.map(bind, mapped)
    return results, [0] * len(results)
