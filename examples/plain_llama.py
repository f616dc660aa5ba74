"""Llama in plain JAX on the CPU, to check llama.py against.

It has no cache and no sharding, reads the tensors as they are stored, and shares no arithmetic
with that model.
"""

import functools
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import DTypeLike
from llama import Config


def rms_norm(x: jax.Array, weight: jax.Array, eps: float) -> jax.Array:
    wide = jnp.float32(x)
    return (wide / jnp.sqrt((wide**2).mean(-1, keepdims=True) + eps)).astype(x.dtype) * weight


def with_positions(heads: jax.Array, base: float) -> jax.Array:
    """A head's halves are the real and imaginary parts of numbers that turn with the position."""
    tokens, _, size = heads.shape
    turns = np.exp(1j * np.outer(np.arange(tokens), 1 / base ** (np.arange(0, size, 2) / size)))
    turned = jax.lax.complex(*jnp.split(jnp.float32(heads), 2, axis=-1)) * turns[:, None]
    return jnp.concatenate([turned.real, turned.imag], axis=-1).astype(heads.dtype)


@functools.partial(jax.jit, static_argnums=0)
def layer(config: Config, x: jax.Array, w: Mapping[str, jax.Array]) -> jax.Array:
    def linear(name: str, rows: jax.Array) -> jax.Array:
        return rows @ w[f"{name}_proj.weight"].T

    normed = rms_norm(x, w["input_layernorm.weight"], config.eps)
    q, k, v = (
        linear(f"self_attn.{n}", normed).reshape(len(x), -1, config.head_size) for n in "qkv"
    )
    q, k = with_positions(q, config.rope_base), with_positions(k, config.rope_base)
    k, v = (jnp.repeat(heads, config.heads // config.kv_heads, axis=1) for heads in (k, v))
    scores = jnp.float32(jnp.einsum("qhd,khd->hqk", q, k)) / config.head_size**0.5
    shares = jax.nn.softmax(scores, where=jnp.tri(len(x), dtype=bool)).astype(x.dtype)
    x += linear("self_attn.o", jnp.einsum("hqk,khd->qhd", shares, v).reshape(len(x), -1))

    normed = rms_norm(x, w["post_attention_layernorm.weight"], config.eps)
    hidden = jax.nn.silu(linear("mlp.gate", normed)) * linear("mlp.up", normed)
    return x + linear("mlp.down", hidden)


@functools.partial(jax.jit, static_argnums=0)
def head(config: Config, x: jax.Array, norm: jax.Array, output: jax.Array) -> jax.Array:
    return jnp.inner(rms_norm(x, norm, config.eps), output)


def logits(
    config: Config, tensors: Mapping[str, np.ndarray], tokens: Sequence[int], dtype: DTypeLike
) -> np.ndarray:
    """Of every position, with weights and activations in `dtype`."""

    def put(tensor: np.ndarray) -> jax.Array:
        return jax.device_put(tensor.astype(dtype), jax.local_devices(backend="cpu")[0])

    x = put(tensors["model.embed_tokens.weight"][list(tokens)])
    for index in range(config.layers):
        prefix = f"model.layers.{index}."
        w = {n.removeprefix(prefix): put(t) for n, t in tensors.items() if n.startswith(prefix)}
        x = layer(config, x, w)
    norm, output = put(tensors["model.norm.weight"]), put(tensors[config.output_name])
    return np.asarray(head(config, x, norm, output), np.float32)
