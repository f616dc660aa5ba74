"""`gated_matmul`: the primitive and its rules.

Under differentiation the primitive also returns the two products, from which the derivative follows
with `matmul` or `ragged_dot`.
"""

import functools
import math
import string
from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import ad, batching, mlir
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike

from jax_ext import _routes, _types
from jax_ext._ops.products import batches as batched
from jax_ext._ops.products import groups as grouping
from jax_ext._ops.products import matmul, ragged, ragged_kernel
from jax_ext._ops.products.batches import Batches
from jax_ext._ops.products.operands import (
    at_least_float32,
    default_precision,
    promoted,
    why_no_kernel,
)
from jax_ext._ops.products.ragged_kernel import Form
from jax_ext._ops.products.rules import add_batch, bilinear_tangent, product_primitive
from jax_ext._ops.rules import Results, new_primitive, with_context
from jax_ext._ops.sharding import explicit
from jax_ext._ops.sharding.splits import Shard, Subscripts

_ACTIVATIONS: dict[str | None, Callable[[jax.Array], jax.Array]] = {
    "silu": jax.nn.silu,
    "gelu": jax.nn.gelu,
    "relu": jax.nn.relu,
}


def gated_matmul(
    x: ArrayLike,
    w_gate: ArrayLike,
    w_up: ArrayLike,
    *,
    activation: Literal["silu", "gelu", "relu"] = "silu",
    group_sizes: ArrayLike | None = None,
    group_offset: ArrayLike | None = None,
    out_sharding: NamedSharding | PartitionSpec | None = None,
) -> jax.Array:
    """`activation(x @ w_gate) * (x @ w_up)`, in one kernel for bfloat16 and float16 on Hopper.

    Args:
      x: An array of shape `(..., K)`, or with groups `(M, K)`.
      w_gate: Weights of shape `(K, N)`, or with groups `(G, K, N)`.
      w_up: Weights of the same shape.
      activation: The function of that name in `jax.nn`. So `"gelu"` is the tanh approximation.
      group_sizes: Makes both products grouped, as in `ragged_dot`.
      group_offset: As in `ragged_dot`.
      out_sharding: The result's sharding on an Explicit mesh. It is needed if K is split.
    """
    if activation not in list(_ACTIVATIONS):
        raise ValueError(
            f"gated_matmul's activation is {activation!r}; use one of {list(_ACTIVATIONS)}"
        )
    rows, gate, up = promoted("gated_matmul", x=x, w_gate=w_gate, w_up=w_up)
    if not jnp.issubdtype(rows.dtype, np.floating):
        raise TypeError(f"gated_matmul's operands are {rows.dtype}; pass floats")
    if gate.shape != up.shape:
        raise TypeError(
            f"gated_matmul's w_gate has shape {gate.shape} and w_up has shape {up.shape}; "
            "make them equal"
        )
    groups = grouping.checked(
        "gated_matmul", {"x": rows, "w_gate": gate}, "K, N", group_sizes, group_offset
    )
    _types.check_summed("gated_matmul", [rows, gate, up])
    like = grouping.like_one_group if groups else jnp.matmul
    sharding = explicit.result_sharding("gated_matmul", like, [rows, gate], out_sharding)
    if sharding and sharding.spec.unreduced:
        raise ValueError(
            f"gated_matmul's out_sharding is {out_sharding}, but the activation needs whole sums; "
            "leave out unreduced"
        )
    form = Form(rows.dtype, activation=activation, precision=default_precision())
    return gated_p.bind(
        *_types.vary_alike([rows, gate, up, *groups]), form=form, batches=(), sharding=sharding
    )[0]


def _combine(gate: jax.Array, up: jax.Array, form: Form) -> jax.Array:
    wide = at_least_float32(form.dtype)
    return (_ACTIVATIONS[form.activation](gate.astype(wide)) * up.astype(wide)).astype(form.dtype)


def _from_factors(gate: jax.Array, up: jax.Array, form: Form) -> Results:
    return [_combine(gate, up, form), *([gate, up] if form.keep_factors else [])]


def _subscripts(x: Any, w_gate: Any, w_up: Any, *groups: Any, form: Form) -> Subscripts:
    counts: dict[str, Any] = {"results": 3 if form.keep_factors else 1, "sums": 2}
    if groups:
        return grouping.subscripts(["mk", "gkn", "gkn"], "mn", groups)._replace(**counts)
    rows = string.ascii_uppercase[: x.ndim - 1]
    return Subscripts((rows + "k", "kn", "kn"), rows + "n", "", **counts)


def _results(x: Any, w: Any, *_: Any, form: Form) -> list[jax.ShapeDtypeStruct]:
    result = jax.ShapeDtypeStruct((*x.shape[:-1], w.shape[-1]), form.dtype)
    return [result] * (3 if form.keep_factors else 1)


def _product(
    x: jax.Array,
    w: jax.Array,
    groups: Results,
    form: Form,
    sharding: NamedSharding | None = None,
    batches: Batches = (),
    which: int = 1,
) -> jax.Array:
    """With the weights at position `which`. Only a grouped product has `batches`."""
    if groups:
        grouped = ragged.Form(w.shape[-3], form.dtype, form.precision)
        own = batched.of_operands(batches, [0, which, 3, 4])
        return ragged.product(x, w, groups, grouped, sharding, own)
    (rows, weights, _), result, *_ = _subscripts(x, w, w, form=form)
    dense = matmul.Form(rows, weights, result, form.dtype, form.precision)
    return matmul.product(x, w, dense, sharding)


def _with_lax(
    x: jax.Array, w_gate: jax.Array, w_up: jax.Array, *groups: jax.Array, form: Form
) -> Results:
    if groups:
        grouped = ragged.Form(len(w_gate), form.dtype, form.precision)
        gate, up = (ragged.with_lax(x, w, *groups, form=grouped)[0] for w in (w_gate, w_up))
    else:
        gate, up = (jnp.matmul(x, w, precision=form.precision) for w in (w_gate, w_up))
    return _from_factors(gate, up, form)


def _on_shard(
    shard: Shard, bind: Callable[..., Results], *operands: Any, form: Form, batches: Batches
) -> Results:
    x, w_gate, w_up, *groups = operands
    groups = list(grouping.on_shard(shard, groups)[0]) if groups else []
    if "k" not in shard.parts:  # Where groups are split, the other devices add zeros to a row.
        found = bind(x, w_gate, w_up, *groups, form=form)
        # If the factors are summed anyway, the result needs no sum of its own.
        return _from_factors(found[1], found[2], form) if found[1:] and shard.total else found
    (x,) = _unfused_p.bind(*operands)
    gate, up = (
        shard.total(_product(x, operands[at], groups, form, None, batches, at)) for at in (1, 2)
    )
    return _from_factors(gate, up, form)


def _report_unfused(ctx: Any, *operands: jax.Array) -> Results:
    reason = (
        "the devices split its contraction, and the activation needs whole sums; "
        "to keep it fused, shard the weights by their columns"
    )
    _routes.report_fallback("jax_ext.gated_matmul", operands, reason, _routes.Route.SEPARATE)
    return operands[:1]


# A shard is traced for no platform, and only a GPU has a fusion to lose.
_unfused_p = new_primitive("jax_ext.unfused", lambda x, *_: [x])
mlir.register_lowering(_unfused_p, lambda ctx, x, *_: [x])
mlir.register_lowering(_unfused_p, with_context(_report_unfused), platform="cuda")


def _why_unsupported(x: jax.Array, w: jax.Array, *_: jax.Array, form: Form) -> str | None:
    return why_no_kernel([x, w], form.dtype) or grouping.why_no_table(math.prod(w.shape[:-2]))


def _with_kernel(
    x: jax.Array, w_gate: jax.Array, w_up: jax.Array, *groups: jax.Array, form: Form
) -> Results:
    results = ragged_kernel.multiply(x.reshape(-1, x.shape[-1]), [w_gate, w_up], groups, form)
    return [y.reshape(*x.shape[:-1], -1) for y in results]


def _batch(operands: Results, dims: Sequence[int | None], **params: Any) -> Any:
    (x, w_gate, w_up, *groups), form, sharding = operands, params["form"], params["sharding"]
    if groups:
        return add_batch(gated_p, operands, dims, **params)
    if dims[0] is not None and tuple(dims[1:]) == (None, None):  # Just more rows.
        params["sharding"] = explicit.with_batch(sharding, operands, dims)
        results = gated_p.bind(jnp.moveaxis(x, dims[0], 0), w_gate, w_up, **params)
        return results, [0] * len(results)

    def composed(x: jax.Array, w_gate: jax.Array, w_up: jax.Array) -> Results:
        gate, up = (_product(x, w, [], form, sharding) for w in (w_gate, w_up))
        return _from_factors(gate, up, form)

    results = jax.vmap(composed, tuple(dims))(*operands)
    return results, [0] * len(results)


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, form: Form, **params: Any) -> Any:
    result, *factors = gated_p.bind(*primals, form=form._replace(keep_factors=True), **params)
    product = functools.partial(_product, groups=primals[3:], form=form, **params)
    changes = [
        bilinear_tangent(
            functools.partial(product, which=at), primals[0], primals[at], tangents[0], tangents[at]
        )
        for at in (1, 2)
    ]
    changes = [jnp.zeros_like(result) if change is None else change for change in changes]
    # The backward pass then keeps the two products alone, and not the activation's float32 steps.
    combine = jax.checkpoint(functools.partial(_combine, form=form), prevent_cse=False)
    _, change = jax.jvp(combine, factors, changes)
    count = 3 if form.keep_factors else 1
    return [result, *factors][:count], [change, *changes][:count]


gated_p = product_primitive(
    "jax_ext.gated_matmul",
    subscripts=_subscripts,
    results=_results,
    with_lax=_with_lax,
    why_unsupported=_why_unsupported,
    with_kernel=_with_kernel,
    on_shard=_on_shard,
)
batching.primitive_batchers[gated_p] = _batch
ad.primitive_jvps[gated_p] = _jvp
