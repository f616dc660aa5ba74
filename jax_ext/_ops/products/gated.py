"""`gated_matmul`: the primitive and its rules.

Under differentiation the primitive also returns the two products, from which the derivative follows
with `matmul` or `ragged_dot`.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import ad
from jax.typing import ArrayLike

from jax_ext import _types
from jax_ext._ops.products import groups as grouping
from jax_ext._ops.products import matmul, matmul_kernel, ragged, ragged_kernel
from jax_ext._ops.products.operands import (
    at_least_float32,
    default_precision,
    promoted,
    why_no_kernel,
)
from jax_ext._ops.products.ragged_kernel import Form
from jax_ext._ops.products.rules import bilinear_tangent, product_primitive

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
) -> jax.Array:
    """`activation(x @ w_gate) * (x @ w_up)`, in one kernel for bfloat16 and float16 on Hopper.

    Args:
      x: An array of shape `(..., K)`, or with groups `(M, K)`.
      w_gate: Weights of shape `(K, N)`, or with groups `(G, K, N)`.
      w_up: Weights of the same shape.
      activation: The function of that name in `jax.nn`. So `"gelu"` is the tanh approximation.
      group_sizes: Makes both products grouped, as in `ragged_dot`.
      group_offset: As in `ragged_dot`.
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
    _types.check_whole("jax_ext.gated_matmul", [rows, gate, up, *groups])
    flat = rows.reshape(math.prod(rows.shape[:-1]), rows.shape[-1])
    operands = _types.vary_alike([flat, gate, up, *groups])
    (result,) = gated_p.bind(
        *operands, form=Form(rows.dtype, activation=activation, precision=default_precision())
    )
    return result.reshape(*rows.shape[:-1], gate.shape[-1])


def _combine(gate: jax.Array, up: jax.Array, form: Form) -> jax.Array:
    wide = at_least_float32(form.dtype)
    return (_ACTIVATIONS[form.activation](gate.astype(wide)) * up.astype(wide)).astype(form.dtype)


def _results(x: Any, w: Any, *_: Any, form: Form) -> list[jax.ShapeDtypeStruct]:
    result = jax.ShapeDtypeStruct((x.shape[0], w.shape[-1]), form.dtype)
    return [result] * (3 if form.keep_factors else 1)


def _product(x: jax.Array, w: jax.Array, groups: Sequence[jax.Array], form: Form) -> jax.Array:
    if groups:
        return ragged.product(x, w, groups, ragged.Form(len(w), form.dtype, form.precision))
    return matmul.product(x, w, matmul_kernel.Form(False, False, False, form.dtype, form.precision))


def _with_lax(
    x: jax.Array, w_gate: jax.Array, w_up: jax.Array, *groups: jax.Array, form: Form
) -> list[jax.Array]:
    if groups:
        grouped = ragged.Form(len(w_gate), form.dtype, form.precision)
        gate, up = (ragged.with_lax(x, w, *groups, form=grouped)[0] for w in (w_gate, w_up))
    else:
        gate, up = (jnp.matmul(x, w, precision=form.precision) for w in (w_gate, w_up))
    return [_combine(gate, up, form), *([gate, up] if form.keep_factors else [])]


def _why_unsupported(x: jax.Array, w: jax.Array, *_: jax.Array, form: Form) -> str | None:
    return why_no_kernel([x, w], form.dtype) or grouping.why_no_table(math.prod(w.shape[:-2]))


def _with_kernel(
    x: jax.Array, w_gate: jax.Array, w_up: jax.Array, *groups: jax.Array, form: Form
) -> list[jax.Array]:
    return ragged_kernel.multiply(x, [w_gate, w_up], groups, form)


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, form: Form) -> tuple[Any, Any]:
    x, w_gate, w_up, *groups = primals
    result, *factors = gated_p.bind(*primals, form=form._replace(keep_factors=True))
    product = functools.partial(_product, groups=groups, form=form)
    changes = [
        bilinear_tangent(product, x, w, tangents[0], dw)
        for w, dw in zip([w_gate, w_up], tangents[1:3], strict=True)
    ]
    changes = [jnp.zeros_like(result) if change is None else change for change in changes]
    # The backward pass then keeps the two products alone, and not the activation's float32 steps.
    combine = jax.checkpoint(functools.partial(_combine, form=form), prevent_cse=False)
    _, change = jax.jvp(combine, factors, changes)
    count = 3 if form.keep_factors else 1
    return [result, *factors][:count], [change, *changes][:count]


gated_p = product_primitive(
    "jax_ext.gated_matmul",
    results=_results,
    with_lax=_with_lax,
    why_unsupported=_why_unsupported,
    with_kernel=_with_kernel,
)
ad.primitive_jvps[gated_p] = _jvp
