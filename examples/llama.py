"""A Llama model with a key-value cache. Devices split its heads and the width of its MLPs."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import P, lax
from jax.sharding import Mesh
from sharding import shard

import jax_ext

AXIS = "model"


class Config(NamedTuple):
    layers: int
    hidden: int
    width: int
    heads: int
    kv_heads: int
    head_size: int
    vocabulary: int
    rope_base: float
    eps: float
    output_name: str  # Of the tensor that gives the logits. It may be the embedding.

    def splits_over(self, ranks: int) -> bool:
        return self.kv_heads % ranks == 0 and self.width % ranks == 0


class Layer(NamedTuple):
    qkv: Any
    attention_out: Any
    mlp_norm: Any
    gate: Any
    up: Any
    down: Any
    next_norm: Any  # The next layer's first norm, or the model's last.


class Weights(NamedTuple):
    embedding: Any
    first_norm: Any
    layers: list[Layer]
    output: Any


class Cache(NamedTuple):
    length: Any
    layers: Any  # Each one's keys and values, of shape (positions, kv_heads, head_size).


COLUMNS, ROWS = P(None, AXIS), P(AXIS)
LAYER_SPECS = Layer(
    qkv=COLUMNS,
    attention_out=ROWS,
    mlp_norm=P(),
    gate=COLUMNS,
    up=COLUMNS,
    down=ROWS,
    next_norm=P(),
)


def weight_specs(config: Config) -> Weights:
    return Weights(embedding=P(), first_norm=P(), layers=[LAYER_SPECS] * config.layers, output=P())


def cache_specs(config: Config) -> Cache:
    return Cache(length=P(), layers=[(COLUMNS, COLUMNS)] * config.layers)


def sharded_weights(config: Config, tensors: Mapping[str, np.ndarray], mesh: Mesh) -> Weights:
    """Checkpoints store (outputs, inputs), and transposing in a step would copy every time."""
    norms = [tensors[f"model.layers.{i}.input_layernorm.weight"] for i in range(config.layers)]
    norms.append(tensors["model.norm.weight"])

    def layer(index: int) -> Layer:
        def transposed(name: str) -> np.ndarray:
            return tensors[f"model.layers.{index}.{name}.weight"].T

        # A key-value head lies beside its query heads, so one split of the columns serves all.
        by_kv_head = config.hidden, config.kv_heads, -1
        qkv = [transposed(f"self_attn.{name}_proj").reshape(by_kv_head) for name in "qkv"]
        return Layer(
            qkv=np.concatenate(qkv, axis=2).reshape(config.hidden, -1),
            attention_out=transposed("self_attn.o_proj"),
            mlp_norm=transposed("post_attention_layernorm"),
            gate=transposed("mlp.gate_proj"),
            up=transposed("mlp.up_proj"),
            down=transposed("mlp.down_proj"),
            next_norm=norms[index + 1],
        )

    weights = Weights(
        embedding=tensors["model.embed_tokens.weight"],
        first_norm=norms[0],
        layers=[layer(index) for index in range(config.layers)],
        output=tensors[config.output_name].T,
    )
    return shard(weights, weight_specs(config), mesh)


def empty_cache(config: Config, positions: int, mesh: Mesh) -> Cache:
    shape = positions, config.kv_heads, config.head_size
    layers = [tuple(np.zeros((2, *shape), jnp.bfloat16)) for _ in range(config.layers)]
    return shard(Cache(np.zeros((), np.int32), layers), cache_specs(config), mesh)


def rotate(heads: jax.Array, positions: jax.Array, base: float) -> jax.Array:
    """These checkpoints pair each element with the one half a head away."""
    first, second = jnp.split(jnp.float32(heads), 2, axis=-1)
    half = first.shape[-1]
    angles = positions[:, None, None] * np.float32(base ** (-np.arange(half) / half))
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    rotated = jnp.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)
    return rotated.astype(heads.dtype)


def attend(
    config: Config, qkv: jax.Array, start: jax.Array, keys: jax.Array, values: jax.Array
) -> tuple[jax.Array, tuple[jax.Array, jax.Array]]:
    """Attention for this device's heads, and their cache with the new tokens in it."""
    tokens, group = len(qkv), config.heads // config.kv_heads
    positions = start + jnp.arange(tokens)
    heads = qkv.reshape(tokens, -1, group + 2, config.head_size)
    queries = heads[:, :, :group].reshape(tokens, -1, config.head_size)
    queries, new_keys = (rotate(x, positions, config.rope_base) for x in (queries, heads[:, :, -2]))
    keys = lax.dynamic_update_slice_in_dim(keys, new_keys, start, axis=0)
    values = lax.dynamic_update_slice_in_dim(values, heads[:, :, -1], start, axis=0)
    visible = jnp.arange(len(keys)) <= positions[:, None]
    attended = jax.nn.dot_product_attention(queries, keys, values, mask=visible[None])
    return attended.reshape(tokens, -1), (keys, values)


def forward_on_device(
    config: Config, w: Weights, cache: Cache, tokens: jax.Array
) -> tuple[jax.Array, Cache]:
    add_and_norm = functools.partial(jax_ext.psum_rms_norm, axis_name=AXIS, eps=config.eps)
    # In float32, the residual stream does not lose the layers' small terms beside its large ones.
    residual = jnp.float32(w.embedding[tokens])
    scale = lax.rsqrt(jnp.square(residual).mean(-1, keepdims=True) + config.eps)
    x = jnp.bfloat16(residual * scale * w.first_norm)
    updated = []
    for layer, cached in zip(w.layers, cache.layers, strict=True):
        attended, cached = attend(config, jax_ext.matmul(x, layer.qkv), cache.length, *cached)
        updated.append(cached)
        term = jax_ext.matmul(attended, layer.attention_out)
        x, residual = add_and_norm(term, residual, layer.mlp_norm)
        term = jax_ext.matmul(jax_ext.gated_matmul(x, layer.gate, layer.up), layer.down)
        x, residual = add_and_norm(term, residual, layer.next_norm)
    # Every device gets the same bits here, so they agree on the next token without a message.
    logits = jax_ext.matmul(x, w.output, preferred_element_type=jnp.float32)
    return logits, Cache(cache.length + len(tokens), updated)


@functools.partial(jax.jit, static_argnames=("config", "mesh"), donate_argnames="cache")
def step(
    config: Config, mesh: Mesh, w: Weights, cache: Cache, tokens: jax.Array
) -> tuple[jax.Array, Cache, jax.Array]:
    """Appends `tokens` to the cache. Returns their logits, it, and the likeliest next token."""
    logits, cache = jax.shard_map(
        functools.partial(forward_on_device, config),
        mesh=mesh,
        in_specs=(weight_specs(config), cache_specs(config), P()),
        out_specs=(P(), cache_specs(config)),
    )(w, cache, tokens)
    return logits, cache, logits[-1:].argmax(-1)
