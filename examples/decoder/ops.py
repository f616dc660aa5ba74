"""The parts of a decoder that differ between plain JAX and jax_ext. Both take the same weights."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import P, lax

import jax_ext
from jax_ext import fp8, moe

TOKENS = P(("data", "expert"))
PALLAS = {
    "block_m": 128,
    "block_n": 128,
    "block_k": 64,
    "max_concurrent_steps": 6,
    "grid_block_n": 8,
}


def plain_norm(x: jax.Array, scale: jax.Array, residual: Any, eps: float) -> Any:
    wide = jnp.float32(rows := x if residual is None else x + residual)
    normed = (wide * lax.rsqrt((wide**2).mean(-1, keepdims=True) + eps) * scale).astype(x.dtype)
    return normed if residual is None else (normed, rows)


def plain_qkv(qkv: Any, positions: Any, frequencies: Any, norm_weights: Any, eps: float) -> Any:
    """The last two heads are a key and a value. NumPy makes the tables, so they are constants."""
    angles = positions[..., None, None] * frequencies
    cos, sin = np.float32([np.cos(angles), np.sin(angles)])

    def rotated(x: jax.Array, scale: jax.Array | None) -> jax.Array:
        a, b = jnp.split(x if scale is None else plain_norm(x, scale, None, eps), 2, -1)
        return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1).astype(x.dtype)

    *pair, value = jnp.split(qkv, [qkv.shape[-2] - 2, qkv.shape[-2] - 1], -2)
    return *map(rotated, pair, norm_weights or [None] * 2), value


def plain_mlp(x: jax.Array, gate_up: jax.Array, down: jax.Array) -> jax.Array:
    gate, up = jnp.unstack(jnp.tensordot(x, gate_up, 1), axis=-2)
    return (jax.nn.silu(gate) * up) @ down


def plain_route(logits: jax.Array, k: int) -> tuple[jax.Array, jax.Array]:
    chosen, ids = lax.top_k(logits, k)
    return ids, jax.nn.softmax(chosen)


@jax.custom_vjp
def _rows(x: jax.Array, order: jax.Array, inverse: jax.Array) -> jax.Array:
    """Gathers rows, each equally often. So its gradient needs no scatter, which is far slower."""
    return x[order]


_rows.defvjp(
    lambda x, order, inverse: (x[order], inverse),
    lambda inverse, g: (g[inverse].sum(1), None, None),
)


def grouped(forward: Any, of_rows: Any, of_weights: Any) -> Callable[..., jax.Array]:
    """A `ragged_dot` from kernels for its three passes, each of `(x, w, dy, sizes)`."""
    product = jax.custom_vjp(lambda x, w, sizes: forward(x, w, None, sizes))
    product.defvjp(
        lambda *operands: (product(*operands), operands),
        lambda saved, dy: (*(f(*saved[:2], dy, saved[2]) for f in (of_rows, of_weights)), None),
    )
    return product


def pallas_passes(**settings: Any) -> list[Callable[..., jax.Array]]:
    """JAX's own kernels for Hopper. They take only sides that their blocks divide."""
    from jax.experimental.pallas.ops.gpu import ragged_dot_mgpu, transposed_ragged_dot_mgpu

    rows = functools.partial(ragged_dot_mgpu.ragged_dot, **settings)
    outer = functools.partial(transposed_ragged_dot_mgpu.transposed_ragged_dot, **settings)
    return [
        lambda x, w, _, sizes: rows(lhs=x, rhs=w, group_sizes=sizes),
        lambda _, w, dy, sizes: rows(lhs=dy, rhs=w, group_sizes=sizes, transpose_rhs=True),
        lambda x, _, dy, sizes: outer(lhs=x, rhs=dy, group_sizes=sizes),
    ]


def plain_ragged_dot(x: jax.Array, w: jax.Array, sizes: jax.Array) -> jax.Array:
    """On a GPU, lax's takes every row through every expert."""
    is_alone = jax.default_backend() == "gpu" and jax.device_count() == 1
    fits = is_alone and not any(side % 128 for side in (len(x), *w.shape[1:]))
    return (grouped(*pallas_passes(**PALLAS)) if fits else lax.ragged_dot)(x, w, sizes)


def plain_experts(
    x: Any, ids: Any, shares: Any, gate_up: Any, down: Any, ragged_dot: Any = plain_ragged_dot
) -> jax.Array:
    order, k = jnp.argsort(ids.ravel()), ids.shape[-1]
    inverse, sizes = jnp.argsort(order), jnp.bincount(ids.ravel(), length=len(down))
    rows = _rows(lax.collapse(x, 0, -1), order // k, inverse.reshape(-1, k))
    gate, up = jnp.split(ragged_dot(rows, lax.collapse(gate_up, 2), sizes), 2, -1)
    rows = _rows(ragged_dot(jax.nn.silu(gate) * up, down, sizes), inverse, order[:, None])
    return (rows.reshape(*ids.shape, -1) * shares[..., None]).sum(-2).astype(x.dtype)


def plain_loss(x: jax.Array, words: jax.Array, labels: jax.Array) -> jax.Array:
    """The logits and their gradient stay in bfloat16, which is the fastest."""
    logits = jnp.float32(x @ words.T)
    is_label = labels[..., None] == jnp.arange(len(words))
    return jax.nn.logsumexp(logits, -1) - jnp.where(is_label, logits, 0).sum(-1)


class Ops(NamedTuple):
    dot_general: Callable[..., jax.Array] = lax.dot_general
    norm: Callable[..., Any] = plain_norm
    qkv: Callable[..., Any] = plain_qkv
    mlp: Callable[..., jax.Array] = plain_mlp
    route: Callable[..., Any] = plain_route
    experts: Callable[..., jax.Array] = plain_experts
    loss: Callable[..., jax.Array] = plain_loss


def with_jax_ext(in_fp8: bool) -> Ops:
    def experts(x: Any, ids: Any, shares: Any, gate_up: Any, down: Any, **split: Any) -> Any:
        return moe.experts(x, ids, shares, gate_up, None, down, fp8=in_fp8, **split)

    def over_devices(*arrays: jax.Array) -> jax.Array:
        if jax.sharding.get_abstract_mesh().shape.get("expert", 1) == 1:
            return experts(*arrays)
        specs = *[TOKENS] * 3, P("expert", None, None, "tensor"), P("expert", "tensor")
        on_each = jax.shard_map(in_specs=specs, out_specs=TOKENS)
        return on_each(lambda *x: lax.psum(experts(*x, axis_name="expert"), "tensor"))(*arrays)

    return Ops(
        dot_general=fp8.dot_general if in_fp8 else jax_ext.dot_general,
        norm=jax_ext.rms_norm,
        qkv=functools.partial(jax_ext.rotary_qkv, kv_heads=1),
        mlp=lambda x, gate_up, down: jax_ext.gated_mlp(x, gate_up, None, down, fp8=in_fp8),
        route=lambda logits, k: moe.route(logits, k)[:2],
        experts=over_devices,
        loss=functools.partial(jax_ext.linear_cross_entropy, transposed=True),
    )
