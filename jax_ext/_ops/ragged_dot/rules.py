"""The primitive of `ragged_dot`, and its rules."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding

from jax_ext._base.mesh_types import vary_alike
from jax_ext._dispatch.op import define_op
from jax_ext._dispatch.sharding.batches import Batches
from jax_ext._dispatch.sharding.rule import Sharding
from jax_ext._dispatch.sharding.splits import Shard
from jax_ext._gemm import algorithms, mixed
from jax_ext._gemm import groups as grouping
from jax_ext._gemm.bilinear import define_bilinear
from jax_ext._gemm.groups import RowGroups
from jax_ext._gemm.launch import why_no_gemm
from jax_ext._gemm.neighbours import Swaps
from jax_ext._ops.ragged_dot.launch import GroupedParams, multiply_rows
from jax_ext._ops.ragged_dot.reference import RaggedDotParams, ragged_with_lax, results
from jax_ext._ops.ragged_dot.weight_gradient import contract_rows


def bind_ragged_dot(
    a: jax.Array,
    b: jax.Array,
    groups: RowGroups,
    params: RaggedDotParams,
    sharding: NamedSharding | None = None,
    batches: Batches = (),
) -> jax.Array:
    operands = vary_alike([a, b, *groups])
    return ragged_p.bind(*operands, params=params, batches=batches, sharding=sharding)[0]


def _rule(a: Any, b: Any, *groups: Any, params: RaggedDotParams) -> str:
    if params.contract_rows:
        return grouping.rule(["mk", "mn"], ["gkn"], groups)
    return grouping.rule(["mk", "gnk" if params.transpose_weights else "gkn"], ["mn"], groups)


def _why_unsupported(
    a: jax.Array, b: jax.Array, *_: jax.Array, params: RaggedDotParams
) -> str | None:
    reason = why_no_gemm([a, b], params.dtype)
    return reason or algorithms.why_another_algorithm(a, b, params.precision)


def _with_kernel(
    a: jax.Array, b: jax.Array, *groups: jax.Array, params: RaggedDotParams
) -> list[jax.Array]:
    if a.dtype != b.dtype:
        wide = params._replace(dtype=np.dtype(np.float32))
        pairs = mixed.pairs_of_terms(a, b, params.precision)
        terms = [_with_kernel(*pair, *groups, params=wide)[0] for pair in pairs]
        return [sum(terms[1:], terms[0]).astype(params.dtype)]
    if params.contract_rows:
        return [contract_rows(a, b, groups, params.held, dtype=params.dtype)]
    return [multiply_rows(a, b, groups, GroupedParams(params.dtype, params.transpose_weights))]


def _on_shard(
    shard: Shard, bind: Callable[..., Any], *operands: Any, params: RaggedDotParams, **_: Any
) -> Any:
    groups, held = grouping.on_shard(shard, operands[2:])
    return bind(*operands[:2], *groups, params=params._replace(held=held))


def _gradient(of_a: bool, params: RaggedDotParams) -> tuple[bool, RaggedDotParams]:
    plain = RaggedDotParams(params.held, params.dtype, params.precision)
    if params.contract_rows:
        return False, plain._replace(transpose_weights=of_a)
    if of_a:
        return True, plain._replace(transpose_weights=not params.transpose_weights)
    return params.transpose_weights, plain._replace(contract_rows=True)


def _with_operand_swapped(at: int, params: RaggedDotParams) -> RaggedDotParams | None:
    is_weights = at == 1 and not params.contract_rows
    return params._replace(transpose_weights=not params.transpose_weights) if is_weights else None


_SWAPS = Swaps(
    _with_operand_swapped, lambda params: (True, params) if params.contract_rows else None
)
ragged_p = define_op(
    "jax_ext.ragged_dot",
    result_types=results,
    reference=ragged_with_lax,
    why_unsupported=_why_unsupported,
    launch=_with_kernel,
    rewrite=_SWAPS.rewrite,
    sharding=Sharding(_rule, _on_shard, groups_at=2),
)
define_bilinear(ragged_p, _gradient, _SWAPS)
