"""The JAX primitive behind the built-in collectives: its type, transpose, batching and lowering."""

import dataclasses
import functools
import math
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, xla
from jax.sharding import get_abstract_mesh

from jax_ext import _collective, _lowering, _routes, _types
from jax_ext._ops.collectives import kernels
from jax_ext._ops.collectives.kernels import Collective
from jax_ext._ops.collectives.tuning import Pattern
from jax_ext._ops.rules import with_context
from jax_ext._routes import Route

collective_p = Primitive("jax_ext_collective")
collective_p.def_impl(functools.partial(xla.apply_primitive, collective_p))


def bind(x: jax.Array, collective: Collective, *, invariant: bool = False) -> jax.Array:
    """`invariant` types the result as equal on all ranks, where `check_vma` is on."""
    x = _types.varying_over(x, frozenset(collective.team._axes))
    if invariant and collective.team._index_groups and jax.typeof(x).mat.varying:
        raise NotImplementedError(
            f"with axis_index_groups, {collective.name} gives a result that check_vma cannot type; "
            "pass check_vma=False to shard_map"
        )
    return collective_p.bind(x, collective=collective, invariant=invariant)


@collective_p.def_abstract_eval
def _result_type(x: ShapedArray, *, collective: Collective, invariant: bool) -> ShapedArray:
    pattern = collective.pattern
    spec = (None,) * pattern.gathers + tuple(x.sharding.spec.partitions)[pattern.scatters :]
    return x.update(
        shape=collective.result_shape(x.shape),
        sharding=x.sharding.update(spec=x.sharding.spec.update(partitions=spec)),
        manual_axis_type=x.mat.update(
            varying=x.mat.varying - set(collective.team._axes if invariant else ())
        ),
    )


def _for_derivatives(collective: Collective) -> Collective:
    if collective.operation not in ("sum", "mean"):
        raise NotImplementedError(
            f"{collective.name} has no derivative, as in jax.lax; apply lax.stop_gradient first"
        )
    # What the user said of the operand does not hold for its tangents.
    tuning = dataclasses.replace(collective.tuning, symmetric=False)
    return dataclasses.replace(collective, tuning=tuning)


def _jvp(tangent: jax.Array, _: jax.Array, *, collective: Collective, invariant: bool) -> jax.Array:
    return collective_p.bind(tangent, collective=_for_derivatives(collective), invariant=invariant)


def _transpose(
    cotangent: Any, x: Any, *, collective: Collective, invariant: bool
) -> list[jax.Array | None]:
    collective = _for_derivatives(collective)
    if isinstance(cotangent, ad.Zero):
        return [None]
    # An invariant result is one value, whose cotangent every rank has. Without check_vma, each
    # rank's copy of a sum has a cotangent of its own.
    if invariant and (collective.pattern.gathers or x.aval.mat.varying):
        whole = _types.varying_over(cotangent, x.aval.mat.varying)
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
    return [bind(cotangent, transposed, invariant=invariant)]


def _batch(
    axis: Any,
    operands: Sequence[jax.Array],
    dims: Sequence[int | None],
    *,
    collective: Collective,
    invariant: bool,
) -> tuple[jax.Array, int | None]:
    collective.team._check_not_hidden_by(axis.name)
    (x,), (dim,), pattern = operands, dims, collective.pattern
    if dim == 0 and pattern.scatters:
        x, dim = jnp.swapaxes(x, 0, 1), 1
    result = collective_p.bind(x, collective=collective, invariant=invariant)
    return result, None if dim is None else dim - pattern.scatters + pattern.gathers


def _with_lax(x: jax.Array, *, collective: Collective, invariant: bool) -> jax.Array:
    axes, groups = collective.team._axes, collective.team._index_groups
    # Widened as the kernels do, so that every route rounds alike.
    widens = collective.pattern.reduces and x.dtype.name in ("bfloat16", "float16")
    y = x.astype(np.float32) if widens else x
    match collective.pattern:
        case _ if x.size == 0:
            y = jnp.zeros(collective.result_shape(x.shape), x.dtype)
        case Pattern.ALL_REDUCE if collective.operation == "mean":
            y = mean_with_lax(x, axes, groups)
        case Pattern.ALL_REDUCE:
            y = getattr(lax, collective.name)(y, axes, axis_index_groups=groups)
        case Pattern.REDUCE_SCATTER:
            y = lax.psum_scatter(y, axes, axis_index_groups=groups)
        case Pattern.ALL_GATHER:
            y = lax.all_gather(y, axes, axis_index_groups=groups)
        case Pattern.ALL_TO_ALL:
            y = lax.all_to_all(y, axes, 0, 0, axis_index_groups=groups)
        case Pattern.PERMUTE:
            y = _ppermute_in_mesh_order(y, axes, collective.pairs)
    return y.astype(x.dtype)


def mean_with_lax(x: jax.Array, axis_name: Hashable, groups: Any) -> jax.Array:
    """Of floats. As in reduction.cuh, the terms are scaled so that their sum cannot overflow."""
    total = functools.partial(lax.psum, axis_name=axis_name, axis_index_groups=groups)
    names = axis_name if isinstance(axis_name, tuple | list) else [axis_name]
    count = math.prod(x.shape[name] for name in names if isinstance(name, int))
    count *= int(total(1, axis_name=tuple(name for name in names if not isinstance(name, int))))
    scale = 0.5 ** (count - 1).bit_length()
    wide = x.astype(np.float32) if x.dtype.itemsize < 4 else x
    return (total(wide * scale) / (count * scale)).astype(x.dtype)


def _ppermute_in_mesh_order(
    x: jax.Array, axes: tuple[str, ...], pairs: Sequence[tuple[int, int]]
) -> jax.Array:
    """lax refuses axes in any other order."""
    ordered = tuple(axis for axis in get_abstract_mesh().axis_names if axis in axes)
    indices = np.arange(lax.axis_size(axes)).reshape([lax.axis_size(axis) for axis in ordered])
    renumbered = indices.transpose([ordered.index(axis) for axis in axes]).ravel()
    return lax.ppermute(x, ordered, [renumbered[list(pair)].tolist() for pair in pairs])


def _on_gpu(
    ctx: mlir.LoweringRuleContext, x: jax.Array, *, collective: Collective, invariant: bool
) -> jax.Array:
    operation, shape = f"jax_ext.{collective.name}", collective.result_shape(x.shape)
    gives_zeros = x.size == 0 or (collective.pattern == Pattern.PERMUTE and not collective.pairs)
    if gives_zeros or collective.team.size == 1:
        _routes.note_no_work(operation, [x])
        return jnp.zeros_like(x, shape=shape) if gives_zeros else x.reshape(shape)
    if reason := kernels.why_unsupported(x, collective):
        _routes.report_fallback(operation, [x], reason)
        return _with_lax(x, collective=collective, invariant=invariant)
    # The call is the same for both routes. The handler picks one at the group's first run.
    mesh = _lowering.mesh_of(ctx)
    reason = _collective.why_out_of_reach(collective.team._replica_groups(mesh), mesh)
    route = Route.NCCL if reason else Route.KERNEL
    reason = reason or "it needs peer access and one /dev/shm; without them NCCL's host API serves"
    _routes.note_route(operation, [x], route, reason, is_final=False)
    return kernels.run(x, collective)


ad.defjvp(collective_p, _jvp)
ad.primitive_transposes[collective_p] = _transpose
batching.fancy_primitive_batchers[collective_p] = _batch
mlir.register_lowering(collective_p, mlir.lower_fun(_with_lax, multiple_results=False))
mlir.register_lowering(collective_p, with_context(_on_gpu, multiple_results=False), platform="cuda")
