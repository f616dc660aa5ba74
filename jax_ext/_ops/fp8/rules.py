"""The primitive of `fp8.matmul`, and its rules."""

from collections.abc import Callable
from typing import Any

import jax

from jax_ext._dispatch.op import define_op
from jax_ext._dispatch.sharding.rule import Sharding
from jax_ext._dispatch.sharding.splits import Shard
from jax_ext._gemm import groups as grouping
from jax_ext._gemm.launch import why_no_gemm
from jax_ext._ops.fp8.launch import multiply_scaled
from jax_ext._ops.fp8.reference import BLOCK, E4M3, Fp8Params, results, with_lax


def _rule(*operands: Any, params: Fp8Params) -> str:
    """Only whole blocks can be split along with their scales."""
    *group, columns, inner = operands[2].shape
    n, k = (
        letter if side % BLOCK == 0 and side > BLOCK else "_"
        for letter, side in [("n", columns), ("k", inner)]
    )
    rows, weights = f"m{k}", "g" * len(group) + n + k
    return grouping.rule([rows, rows, weights, weights], [f"m{n}"], operands[4:])


def _on_shard(
    shard: Shard, bind: Callable[..., Any], *operands: Any, params: Fp8Params, **_: Any
) -> Any:
    groups = grouping.on_shard(shard, operands[4:])[0] if operands[4:] else ()
    return bind(*operands[:4], *groups, params=params)


def _why_unsupported(*operands: jax.Array, params: Fp8Params) -> str | None:
    return why_no_gemm([operands[0], operands[2]], params.dtype, [E4M3.name])


def _with_kernel(*operands: jax.Array, params: Fp8Params) -> list[jax.Array]:
    x, x_scales, w, w_scales, *groups = operands
    return [multiply_scaled(x, x_scales, w, w_scales, groups, params.dtype)]


def _refuse_derivative(*_: object, **__: object) -> None:
    raise TypeError(
        "jax_ext.fp8.matmul has no derivative; train with jax_ext.matmul or jax_ext.ragged_dot, "
        "or give it one with jax.custom_vjp"
    )


fp8_p = define_op(
    "jax_ext.fp8.matmul",
    result_types=results,
    reference=with_lax,
    why_unsupported=_why_unsupported,
    launch=_with_kernel,
    jvp=_refuse_derivative,
    sharding=Sharding(_rule, _on_shard, groups_at=4),
)
