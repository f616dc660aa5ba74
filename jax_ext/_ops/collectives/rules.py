"""The JAX primitive behind the built-in collectives, and its rules.

It has one operand until it is lowered, when calls are combined.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.core import ShapedArray
from jax.interpreters import ad

from jax_ext._base.mesh_types import varying_over
from jax_ext._dispatch.op import define_op
from jax_ext._dispatch.primitives import Results
from jax_ext._dispatch.route import Route, Way
from jax_ext._dispatch.topology import Hosts
from jax_ext._ops.collectives import network
from jax_ext._ops.collectives.dividing import why_unsupported, with_kernels
from jax_ext._ops.collectives.reference import CollectiveParams, Pattern, with_lax
from jax_ext._ops.collectives.stages import has_stages, in_stages, small_together


def bind_collective(
    x: jax.Array, collective: CollectiveParams, *, invariant: bool = False
) -> jax.Array:
    """`invariant` types the result as equal on all ranks, where `check_vma` is on."""
    x = varying_over(x, frozenset(collective.team._axes))
    if invariant and collective.team._index_groups and jax.typeof(x).mat.varying:
        raise NotImplementedError(
            f"with axis_index_groups, {collective.name} gives a result that check_vma cannot type; "
            "pass check_vma=False to shard_map"
        )
    return collective_p.bind(x, collective=collective, invariant=invariant)[0]


def _result_type(x: ShapedArray, collective: CollectiveParams, invariant: bool) -> Any:
    pattern = collective.pattern
    spec = (None,) * pattern.gathers + tuple(x.sharding.spec.partitions)[pattern.scatters :]
    return x.update(
        shape=collective.result_shape(x.shape),
        sharding=x.sharding.update(spec=x.sharding.spec.update(partitions=spec)),
        manual_axis_type=x.mat.update(
            varying=x.mat.varying - set(collective.team._axes if invariant else ())
        ),
    )


def _for_derivatives(collective: CollectiveParams) -> CollectiveParams:
    if collective.operation not in ("sum", "mean"):
        raise NotImplementedError(
            f"{collective.name} has no derivative, as in jax.lax; apply lax.stop_gradient first"
        )
    return dataclasses.replace(collective, tuning=collective.tuning.for_new_arrays())


def _jvp(
    primals: Results, tangents: Results, *, collective: CollectiveParams, **static: bool
) -> Any:
    linear = _for_derivatives(collective)
    results = collective_p.bind(*primals, collective=collective, **static)
    return results, collective_p.bind(*tangents, collective=linear, **static)


def _transpose(
    cotangents: Any, x: Any, *, collective: CollectiveParams, invariant: bool
) -> list[jax.Array | None]:
    (cotangent,), collective = cotangents, _for_derivatives(collective)
    if isinstance(cotangent, ad.Zero):
        return [None]
    # An invariant result is one value, whose cotangent every rank has. Without check_vma, each
    # rank's copy of a sum has a cotangent of its own.
    if invariant and (collective.pattern.gathers or x.aval.mat.varying):
        whole = varying_over(cotangent, x.aval.mat.varying)
        if collective.operation == "mean":
            return [whole / collective.team.size]
        return [
            whole[lax.axis_index(collective.team._axes)] if collective.pattern.gathers else whole
        ]
    changes: dict[str, Any] = {
        Pattern.ALL_GATHER: {"name": "psum_scatter", "pattern": Pattern.REDUCE_SCATTER},
        Pattern.REDUCE_SCATTER: {"name": "all_gather", "pattern": Pattern.ALL_GATHER},
    }.get(collective.pattern, {})
    pairs = tuple((destination, source) for source, destination in collective.pairs)
    transposed = dataclasses.replace(collective, pairs=pairs, **changes)
    return [bind_collective(cotangent, transposed, invariant=invariant)]


def _batch(operands: Results, dims: Sequence[int], **static: Any) -> tuple[Results, list[int]]:
    (x,), (dim,), pattern = operands, dims, static["collective"].pattern
    if dim == 0 and pattern.scatters:
        x, dim = jnp.swapaxes(x, 0, 1), 1
    return collective_p.bind(x, **static), [dim - pattern.scatters + pattern.gathers]


def _gives_zeros(x: jax.Array, collective: CollectiveParams) -> bool:
    return x.size == 0 or (collective.pattern == Pattern.PERMUTE and not collective.pairs)


def has_work(x: Any, collective: CollectiveParams) -> bool:
    return collective.team.size > 1 and not _gives_zeros(x, collective)


def _without_peers(x: jax.Array, *, collective: CollectiveParams, invariant: bool) -> Results:
    shape = collective.result_shape(x.shape)
    return [jnp.zeros_like(x, shape=shape) if _gives_zeros(x, collective) else x.reshape(shape)]


def _across_hosts(hosts: Hosts, *types: Any, collective: CollectiveParams, invariant: bool) -> Way:
    if has_stages(collective, hosts):
        return Way(
            Route.SEPARATE,
            f"it goes in stages, over {len(hosts.blocks)} x {hosts.each} ranks",
            lambda *arrays, **_: in_stages(
                arrays, collective, hosts, bind_collective, in_parts=True
            ),
        )

    def copies(*arrays: jax.Array, **_: object) -> Results:
        return small_together(arrays, collective, lambda x: network.copy(x, collective))

    if all(reasons := [network.why_by_nccl(x, collective) for x in types]):
        return Way(Route.NCCL, str(reasons[0]), copies)
    return Way(
        Route.KERNEL, "it needs GIN across hosts; without that NCCL's host API serves", copies
    )


collective_p = define_op(
    "jax_ext.collective",
    result_types=lambda *arrays, **static: [_result_type(x, **static) for x in arrays],
    reference=lambda *arrays, collective, invariant: [with_lax(x, collective) for x in arrays],
    launch=lambda *arrays, collective, invariant: with_kernels(arrays, collective),
    why_unsupported=lambda x, *_, collective, invariant: why_unsupported(x, collective),
    has_work=lambda x, *_, collective, invariant: has_work(x, collective),
    without_work=_without_peers,
    jvp=_jvp,
    transpose=_transpose,
    batch=_batch,
    team=lambda collective, invariant: collective.team,
    # The call is the same for both routes. The handler picks one at the group's first run.
    out_of_reach=Route.NCCL,
    across_hosts=_across_hosts,
    title=lambda collective, invariant: f"jax_ext.{collective.name}",
)
