"""What the fused operations' primitives have in common: their peers, and their choice of route."""

import dataclasses
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from jax_ext import _collective, _lowering, _routes, _types
from jax_ext._collective import Team
from jax_ext._ops.collectives import dispatch, kernels, primitive, tuning
from jax_ext._ops.collectives.tuning import Pattern, Tuning
from jax_ext._ops.rules import Results, new_primitive, with_context
from jax_ext._primitive import PEERS_SHOW_LATER, bind_each
from jax_ext._routes import Route

_NAMES = {
    Pattern.ALL_REDUCE: "psum",
    Pattern.REDUCE_SCATTER: "psum_scatter",
    Pattern.ALL_GATHER: "all_gather",
    Pattern.ALL_TO_ALL: "all_to_all",
}


class Peers(NamedTuple):
    team: Team
    tuning: Tuning

    @property
    def axes(self) -> frozenset[str]:
        return frozenset(self.team._axes)

    @property
    def blocks(self) -> int:
        """The most for a kernel without a matrix product."""
        return min(self.tuning.max_blocks, self.tuning.multiprocessors)

    def run(self, pattern: Pattern, x: jax.Array) -> jax.Array:
        """An unfused collective. Chunks for or from the ranks lie along the first axis."""
        collective = kernels.Collective(_NAMES[pattern], pattern, self.team, self.tuning)
        return primitive.bind(x, collective, invariant=pattern == Pattern.ALL_REDUCE)


def peers_along(
    name: str, axis_name: Hashable, operands: Sequence[jax.Array], groups: dispatch.Groups = None
) -> Peers | None:
    """None if a `vmap` binds any of the axes."""
    _types.check_whole(f"jax_ext.{name}", operands)
    team = dispatch.team_along(name, operands, axis_name, groups)
    return Peers(team, dataclasses.replace(tuning.current(), symmetric=False)) if team else None


def fused_primitive(
    operation: str,
    *,
    result_types: Callable[..., Sequence[Any]],
    composed: Callable[..., Results],
    has_work: Callable[..., bool],
    why_unsupported: Callable[..., str | None],
    with_kernel: Callable[..., Results],
    batch: Callable[..., Any] | None = None,
) -> Primitive:
    """A primitive with a list of results. Each function takes its operands and parameters.

    `composed` does the same in separate operations. It also serves where there is nothing to fuse,
    which `has_work` tells. `batch` is a batching rule that returns None where a loop must do.
    """
    fused = new_primitive(operation, result_types)

    def on_gpu(ctx: mlir.LoweringRuleContext, *operands: Any, peers: Peers, **params: Any) -> Any:
        mesh = _lowering.mesh_of(ctx)
        if not has_work(*operands, peers=peers, **params):
            _routes.note_route(operation, operands, Route.SEPARATE, "there is nothing to fuse")
        elif reason := _collective.why_out_of_reach(peers.team._replica_groups(mesh), mesh):
            _routes.report_route(operation, operands, reason, Route.SEPARATE)
        elif reason := _routes.why_not_hopper() or why_unsupported(*ctx.avals_in, **params):
            _routes.report_fallback(operation, operands, reason, Route.SEPARATE)
        else:
            _routes.note_route(operation, operands, Route.KERNEL, PEERS_SHOW_LATER, is_final=False)
            return with_kernel(*operands, peers=peers, **params)
        return composed(*operands, peers=peers, **params)

    def batch_rule(
        axis: Any, operands: Sequence[jax.Array], dims: Sequence[int | None], **params: Any
    ) -> Any:
        params["peers"].team._check_not_hidden_by(axis.name)
        if at_once := batch and batch(operands, dims, **params):
            return at_once
        if axis.spmd_name and any(dim is not None for dim in dims):
            # The loop maps every result, also one that no mapped operand affects.
            operands = [_types.varying_over(x, frozenset(axis.spmd_name)) for x in operands]
        return bind_each(fused, operands, dims, **params)

    batching.fancy_primitive_batchers[fused] = batch_rule
    mlir.register_lowering(fused, mlir.lower_fun(composed))
    mlir.register_lowering(fused, with_context(on_gpu), platform="cuda")
    return fused
