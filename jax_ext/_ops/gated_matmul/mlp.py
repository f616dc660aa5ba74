"""`gated_mlp`, whose backward pass fuses across its products."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike

from jax_ext._dispatch.primitives import Results
from jax_ext._dispatch.residuals import named, with_named_results
from jax_ext._gemm.epilogue.sharding import whole_sums
from jax_ext._gemm.groups import checked_groups
from jax_ext._ops.fp8 import mlp as in_fp8
from jax_ext._ops.gated_matmul.api import checked
from jax_ext._ops.gated_matmul.reference import ACTIVATIONS, Activation, GatedParams
from jax_ext._ops.gated_matmul.rules import gated_p, packed_product, product
from jax_ext._ops.gemm.api import with_epilogue


class _Layer(NamedTuple):
    params: GatedParams
    hidden_sharding: NamedSharding | None
    out_sharding: NamedSharding | PartitionSpec | None


@with_named_results
def gated_mlp(
    x: ArrayLike,
    w_gate: Any,
    w_up: Any,
    w_down: Any,
    *,
    activation: Activation = "silu",
    group_sizes: ArrayLike | None = None,
    group_offset: ArrayLike | None = None,
    out_sharding: NamedSharding | PartitionSpec | None = None,
    fp8: in_fp8.Fp8 = False,
) -> jax.Array:
    """`gated_matmul(x, w_gate, w_up) @ w_down`, with the gate's derivative in an epilogue.

    Its backward pass needs only the two inner products, not the hidden values too. It has no
    forward-mode derivative.

    Args:
      x: An array of shape `(..., K)`, or with groups `(M, K)`.
      w_gate: Weights of shape `(K, F)`, or with groups `(G, K, F)`.
      w_up: Weights of the same shape, or None if `w_gate` holds both, as in `gated_matmul`.
      w_down: Weights of shape `(F, N)`, or with groups `(G, F, N)`.
      activation: As in `gated_matmul`.
      group_sizes: Makes all products grouped, as in `ragged_dot`.
      group_offset: As in `ragged_dot`.
      out_sharding: The result's sharding on an Explicit mesh. It is needed if F is split.
      fp8: Runs all products and their gradients in block-scaled fp8. `"power_of_two"` also rounds
        the scales up to those. Weights from `fp8.quantize_weights` imply fp8. So do frozen
        `(values, scales)`, which are `(F, K)` and `(N, F)` as checkpoints store them.
    """
    weights = {"w_gate": w_gate, "w_up": w_up, "w_down": w_down}
    run = functools.partial(_in_16_bits, activation, group_sizes, group_offset, out_sharding)
    if not in_fp8.is_wanted("gated_mlp", fp8, *weights.values()):
        return run(x, **weights)
    stack = "g" * (group_sizes is not None)
    inward = stack + ("kpn" if w_up is None else "kn")
    letters = {"w_gate": inward, "w_up": inward, "w_down": f"{stack}no"}
    layer = in_fp8.Mlp("gated_mlp", run, x, weights, letters)
    held = layer.sides.get("g", 1)
    groups = checked_groups("gated_mlp", group_sizes, group_offset, "w_gate", held) if stack else ()
    return layer.run(in_fp8.options_now(activation, fp8), groups)


def _in_16_bits(
    activation: Activation,
    group_sizes: Any,
    group_offset: Any,
    out_sharding: Any,
    x: Any,
    w_gate: Any,
    w_down: Any,
    w_up: Any = None,
) -> jax.Array:
    arrays = {"x": x, "w_gate": w_gate, "w_up": w_up, "w_down": w_down}
    operands, params = checked("gated_mlp", arrays, activation, group_sizes, group_offset)
    rows, gate, up, down, *groups = operands
    if rows.dtype.itemsize > 4:
        raise TypeError(f"gated_mlp's operands are {rows.dtype}; pass floats of up to 32 bits")
    half = params.half_type(gate)
    if down.shape[:-1] != (*half.shape[:-2], half.shape[-1]):
        raise TypeError(
            f"gated_mlp's w_gate has shape {gate.shape} and w_down has shape {down.shape}, but "
            "they must be (..., K, F) and (..., F, N); check their order"
        )
    hidden_sharding = whole_sums("gated_mlp", rows, half, bool(groups), None)
    return _mlp(_Layer(params, hidden_sharding, out_sharding), rows, gate, up, down, groups)


def _down(layer: _Layer, hidden: jax.Array, w_down: jax.Array, groups: Results) -> jax.Array:
    sharding = whole_sums("gated_mlp", hidden, w_down, bool(groups), layer.out_sharding)
    return product(hidden, w_down, groups, layer.params, sharding)


def _run(layer: _Layer, *operands: Any, keep_factors: bool) -> tuple[jax.Array, Results]:
    x, w_gate, w_up, w_down, groups = operands
    params = layer.params._replace(keep_factors=keep_factors)
    hidden, *factors = gated_p.bind(
        x, w_gate, w_up, *groups, params=params, batches=(), sharding=layer.hidden_sharding
    )
    return _down(layer, hidden, w_down, groups), factors


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _mlp(layer: _Layer, x: Any, w_gate: Any, w_up: Any, w_down: Any, groups: Results) -> jax.Array:
    return _run(layer, x, w_gate, w_up, w_down, groups, keep_factors=False)[0]


def _forward(layer: _Layer, *operands: Any) -> tuple[jax.Array, Any]:
    y, factors = _run(layer, *operands, keep_factors=True)
    return y, (operands, named("jax_ext.gated_matmul.factors", factors))


def _backward(layer: _Layer, saved: Any, dy: jax.Array) -> tuple[Any, ...]:
    (x, w_gate, w_up, w_down, groups), factors = saved

    def through_gate(d_hidden: jax.Array, *factors: jax.Array) -> list[jax.Array]:
        activation = ACTIVATIONS[layer.params.activation]
        wide = [factor.astype(jnp.float32) for factor in factors]
        hidden, backward = jax.vjp(lambda gate, up: activation(gate) * up, *wide)
        return [y.astype(x.dtype) for y in (hidden, *backward(d_hidden))]

    is_packed, sharding = layer.params.is_packed, layer.hidden_sharding
    with jax.default_matmul_precision(layer.params.precision):
        hidden, *d_factors = with_epilogue(
            dy, w_down, factors, through_gate, True, (*groups, None, None)[:2], sharding, is_packed
        )

    def inner(x: jax.Array, w_gate: jax.Array, w_up: jax.Array) -> list[jax.Array]:
        if is_packed:
            return [packed_product(x, w_gate, groups, layer.params, sharding)]
        return [product(x, w, groups, layer.params, sharding) for w in (w_gate, w_up)]

    (dx,) = jax.linear_transpose(lambda x: inner(x, w_gate, w_up), x)(d_factors)
    dw_gate, dw_up = jax.linear_transpose(functools.partial(inner, x), w_gate, w_up)(d_factors)
    (dw_down,) = jax.linear_transpose(lambda w: _down(layer, hidden, w, groups), w_down)(dy)
    return dx, dw_gate, None if is_packed else dw_up, dw_down, None


_mlp.defvjp(_forward, _backward)
