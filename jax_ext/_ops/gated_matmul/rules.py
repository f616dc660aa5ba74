"""The primitive of `gated_matmul`, and its rules.

Under differentiation the primitive also returns the two products, from which the derivative follows
with `matmul` or `ragged_dot`.
"""

import functools
import string
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec, reshard

from jax_ext._dispatch.op import define_op, define_unfused
from jax_ext._dispatch.primitives import Results
from jax_ext._dispatch.residuals import named
from jax_ext._dispatch.sharding import batches as batched
from jax_ext._dispatch.sharding import explicit
from jax_ext._dispatch.sharding.batches import Batches
from jax_ext._dispatch.sharding.rule import Sharding
from jax_ext._dispatch.sharding.splits import Shard
from jax_ext._gemm import groups as grouping
from jax_ext._gemm.bilinear import bilinear_tangent
from jax_ext._gemm.launch import why_no_gemm
from jax_ext._ops.gated_matmul.launch import with_kernel
from jax_ext._ops.gated_matmul.reference import (
    GatedParams,
    combine,
    from_factors,
    results,
    with_lax,
)
from jax_ext._ops.matmul.reference import MatmulParams
from jax_ext._ops.matmul.rules import bind_matmul
from jax_ext._ops.ragged_dot.reference import RaggedDotParams
from jax_ext._ops.ragged_dot.rules import bind_ragged_dot


def _rule(x: Any, w_gate: Any, w_up: Any, *groups: Any, params: GatedParams) -> str:
    count, weights = 3 if params.keep_factors else 1, "k_n" if params.is_packed else "kn"
    if groups:
        return grouping.rule(["mk", *["g" + weights] * 2], ["mn"] * count, groups)
    return f"... k, {' '.join(weights)}, {' '.join(weights)} -> {', '.join(['... n +k'] * count)}"


def product(
    x: jax.Array,
    w: jax.Array,
    groups: Results,
    params: GatedParams,
    sharding: NamedSharding | None = None,
    batches: Batches = (),
    which: int = 1,
) -> jax.Array:
    """With the weights at position `which`. Only a grouped product has `batches`."""
    if groups:
        grouped = RaggedDotParams(w.shape[-3], params.dtype, params.precision)
        own = batched.of_operands(batches, [0, which, 3, 4])
        return bind_ragged_dot(x, w, groups, grouped, sharding, own)
    rows = string.ascii_uppercase[: x.ndim - 1]
    dense = MatmulParams(rows + "k", "kn", rows + "n", params.dtype, params.precision)
    return bind_matmul(x, w, dense, sharding)


def packed_product(
    x: jax.Array,
    w: jax.Array,
    groups: Results,
    params: GatedParams,
    sharding: NamedSharding | None = None,
    batches: Batches = (),
) -> jax.Array:
    """Both products, of shape (..., 2, N). `sharding` is that of one."""
    wanted = merged = sharding
    if sharding:
        *rows, columns = sharding.spec.partitions
        wanted = sharding.update(spec=PartitionSpec(*rows, None, columns))
        merged = sharding.update(spec=PartitionSpec(*rows, None))
    if groups:
        y = product(x, lax.collapse(w, w.ndim - 2), groups, params, merged, batches)
        y = y.reshape(*y.shape[:-1], *w.shape[-2:])
        return reshard(y, wanted) if wanted else y
    letters = string.ascii_uppercase[: x.ndim - 1]
    dense = MatmulParams(letters + "k", "kpn", letters + "pn", params.dtype, params.precision)
    return bind_matmul(x, w, dense, wanted)


def _on_shard(
    shard: Shard,
    bind: Callable[..., Results],
    *operands: Any,
    params: GatedParams,
    batches: Batches,
) -> Results:
    x, w_gate, w_up, *groups = operands
    groups = list(grouping.on_shard(shard, groups)[0]) if groups else []
    if "k" not in shard.parts or not shard.total:
        # Where groups are split, the other devices add zeros to a row.
        found = bind(x, w_gate, w_up, *groups, params=params)
        # If the factors are summed anyway, the result needs no sum of its own.
        return from_factors(found[1], found[2], params) if found[1:] and shard.total else found
    x = _tell_of_split(*operands)
    gate, up = (
        shard.total(product(x, w, groups, params, None, batches, at), 0)
        for at, w in enumerate(params.halves(w_gate, w_up), 1)
    )
    return from_factors(gate, up, params)


_tell_of_split = define_unfused(
    "jax_ext.gated_matmul",
    "the devices split its contraction, and the activation needs whole sums; "
    "to keep it fused, shard the weights by their columns",
)


def _why_unsupported(x: jax.Array, w: jax.Array, *_: jax.Array, params: GatedParams) -> str | None:
    return why_no_gemm([x, w], params.dtype)


def _batch(operands: Results, dims: Sequence[int | None], **static: Any) -> Any:
    (x, w_gate, w_up, *groups), params, sharding = operands, static["params"], static["sharding"]
    if groups:
        return None
    if dims[0] is not None and tuple(dims[1:]) == (None, None):  # Just more rows.
        static["sharding"] = explicit.with_batch(sharding, operands, dims)
        results = gated_p.bind(jnp.moveaxis(x, dims[0], 0), w_gate, w_up, **static)
        return results, [0] * len(results)

    def composed(x: jax.Array, w_gate: jax.Array, w_up: jax.Array) -> Results:
        gate, up = (product(x, w, [], params, sharding) for w in params.halves(w_gate, w_up))
        return from_factors(gate, up, params)

    results = jax.vmap(composed, tuple(dims))(*operands)
    return results, [0] * len(results)


def _jvp(
    primals: Sequence[Any], tangents: Sequence[Any], *, params: GatedParams, **static: Any
) -> Any:
    result, *factors = gated_p.bind(*primals, params=params._replace(keep_factors=True), **static)
    factors = named("jax_ext.gated_matmul.factors", factors)

    def change_of(function: Callable[..., jax.Array], at: int, **more: int) -> Any:
        times = functools.partial(function, groups=primals[3:], params=params, **static, **more)
        return bilinear_tangent(times, primals[0], primals[at], tangents[0], tangents[at])

    if params.is_packed:
        both = change_of(packed_product, 1)
        found = [None] * 2 if both is None else list(jnp.unstack(both, axis=-2))
    else:
        found = [change_of(product, at, which=at) for at in (1, 2)]
    changes = [jnp.zeros_like(result) if change is None else change for change in found]
    # The backward pass then keeps the two products alone, and not the activation's float32 steps.
    gate = jax.checkpoint(functools.partial(combine, params=params), prevent_cse=False)
    _, change = jax.jvp(gate, factors, changes)
    count = 3 if params.keep_factors else 1
    return [result, *factors][:count], [change, *changes][:count]


gated_p = define_op(
    "jax_ext.gated_matmul",
    result_types=results,
    reference=with_lax,
    why_unsupported=_why_unsupported,
    launch=with_kernel,
    jvp=_jvp,
    batch=_batch,
    sharding=Sharding(_rule, _on_shard, groups_at=3, sums=2),
)
