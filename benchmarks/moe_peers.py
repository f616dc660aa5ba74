"""Expert layers with their routers, for moe.py to time. All take the same arrays."""

import importlib.util
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import torch
from jax import lax

import jax_ext
from jax_ext import moe

type Call = Callable[[int], Any]


class Layer(NamedTuple):
    x: Any
    router: Any
    gate: Any
    up: Any
    down: Any


def ours(layer: Layer, k: int) -> jax.Array:
    routing = moe.route(layer.x @ layer.router, k)
    return moe.experts(layer.x, routing.expert_ids, routing.weights, *layer[2:])


@jax.custom_vjp
def _permute(rows: jax.Array, order: jax.Array, inverse: jax.Array) -> jax.Array:
    """`rows[order]`. Its gradient is a gather too, where JAX would use a slower scatter."""
    return rows[order]


_permute.defvjp(
    lambda rows, order, inverse: (rows[order], inverse), lambda inverse, g: (g[inverse], None, None)
)


def unfused(layer: Layer, k: int) -> jax.Array:
    """Our grouped products, between XLA's sorts, gathers and sums."""
    x = layer.x
    logits, ids = lax.top_k(jnp.float32(x @ layer.router), k)
    order = jnp.argsort(ids.ravel())
    inverse = jnp.argsort(order)
    sizes = jnp.bincount(ids.ravel(), length=len(layer.gate))
    rows = _permute(jnp.repeat(x, k, axis=0), order, inverse)
    hidden = jax_ext.gated_matmul(rows, layer.gate, layer.up, group_sizes=sizes)
    results = _permute(jax_ext.ragged_dot(hidden, layer.down, sizes), inverse, order)
    shares = jax.nn.softmax(logits)[..., None]
    return (results.reshape(len(x), k, -1) * shares).sum(1).astype(x.dtype)


def has_sonic() -> bool:
    return importlib.util.find_spec("sonicmoe") is not None


def sonic(layer: Layer, dy: jax.Array, k: int) -> dict[str, Call]:
    """Its passes, on copies in its own layout. Their first calls tune it."""
    from sonicmoe import moe_TC_softmax_topk_layer

    x, router, gate, up, down, cotangent = map(
        torch.from_dlpack, jax.block_until_ready((*layer, dy))
    )
    fused = torch.stack([gate.mT, up.mT], 2).flatten(1, 2)
    leaves = [y.contiguous().detach().requires_grad_() for y in (x, router.T, fused, down.mT)]

    def run(**options: bool) -> torch.Tensor:
        inwards, outwards = (w.permute(1, 2, 0) for w in leaves[2:])
        stream = torch.cuda.current_stream().cuda_stream
        operands = *leaves[:2], inwards, None, outwards, None
        return moe_TC_softmax_topk_layer(*operands, k, stream, **options)[0]

    def step(_: int) -> tuple[torch.Tensor, torch.Tensor]:
        y = run()
        return y.detach(), torch.autograd.grad(y, leaves, cotangent)[0]

    forward = torch.no_grad()(lambda _: [run(is_inference_mode_enabled=True)])
    return {"forward": forward, "step": step}
