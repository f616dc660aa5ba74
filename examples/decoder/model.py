"""A Llama-style or Qwen3-MoE-style decoder in Flax."""

import functools
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jax import P, lax

from .ops import TOKENS, Ops

BALANCE = 1e-3  # The weight of the loss that spreads tokens over the experts.
BF16, INIT = jnp.bfloat16, nn.initializers.normal(0.02)


class Config(NamedTuple):
    layers: int
    hidden: int
    width: int
    heads: int
    kv_heads: int
    head_size: int
    vocabulary: int
    rope_base: float = 500_000
    eps: float = 1e-5
    tied: bool = False
    experts: int = 0  # With experts, queries and keys are normalised too.
    choices: int = 0

    def broken_rule(self, data: int, expert: int = 1, tensor: int = 1) -> str | None:
        """On a mesh of these sides."""
        for name, divisor, words in [
            ("heads", self.kv_heads, "the key and value heads"),
            ("head_size", 8, "cuDNN's step"),
            ("hidden", data, "the data axis"),
            ("experts", expert, "the expert axis"),
            *((name, tensor, "the tensor axis") for name in ("kv_heads", "width", "vocabulary")),
        ]:
            if getattr(self, name) % divisor:
                return (
                    f"{name} is {getattr(self, name)}, but must be a multiple of {words}, {divisor}"
                )
        if not bool(self.experts) <= self.choices <= self.experts:
            return "experts and choices go together, with no more choices than experts"
        return None

    def flops_a_token(self, sequence: int) -> int:
        """Of the products in both passes, with half of the attention's matrix."""
        heads = 2 * (self.heads + self.kv_heads) * self.head_size
        layer = self.hidden * (heads + 3 * self.width * max(self.choices, 1) + self.experts)
        attention = sequence * self.heads * self.head_size
        return 6 * (self.layers * (layer + attention) + self.hidden * self.vocabulary)


MODELS = {
    "small": Config(2, 128, 256, 4, 2, 32, 256),
    "small-moe": Config(2, 128, 128, 4, 2, 32, 256, experts=8, choices=2),
    "Llama-3-8B": Config(32, 4096, 14336, 32, 8, 128, 128256),
    "Qwen3-30B-A3B": Config(48, 2048, 768, 32, 4, 128, 151936, 1e6, 1e-6, experts=128, choices=8),
}


class Norm(nn.Module):
    """Adds a branch to the residual stream, and gives the norm of that sum and the sum itself."""

    config: Config
    ops: Ops

    @nn.compact
    def __call__(self, x: jax.Array, stream: jax.Array | None) -> Any:
        scale, x = (
            self.param("scale", nn.ones, x.shape[-1:]),
            lax.with_sharding_constraint(x, TOKENS),
        )
        found = self.ops.norm(x, scale, residual=stream, eps=self.config.eps)
        return (found, x) if stream is None else found


class Block(nn.Module):
    config: Config
    ops: Ops

    @nn.compact
    def __call__(self, x: jax.Array, stream: jax.Array | None) -> tuple[jax.Array, jax.Array, Any]:
        c, ops, group = self.config, self.ops, self.config.heads // self.config.kv_heads
        dense = functools.partial(
            nn.DenseGeneral,
            use_bias=False,
            dtype=BF16,
            kernel_init=INIT,
            dot_general=ops.dot_general,
        )

        def weights(name: str, *shape: int) -> jax.Array:
            return self.param(name, INIT, shape).astype(BF16)

        x, stream = Norm(c, ops, name="first_norm")(x, stream)
        # Each key and value lies beside its queries, so that devices can split them.
        qkv = dense((c.kv_heads, group + 2, c.head_size), name="qkv")(x)
        scales = c.experts and [self.param(f"{y}_norm", nn.ones, c.head_size) for y in "qk"]
        frequencies = np.float32(c.rope_base ** -(np.arange(0, c.head_size, 2) / c.head_size))
        positions = np.arange(x.shape[1])[:, None]
        heads = ops.qkv(qkv, positions, frequencies, norm_weights=scales or None, eps=c.eps)
        q, k, v = (lax.collapse(y, 2, 4) for y in heads)
        kernel: Any = "cudnn" if jax.default_backend() == "gpu" else "xla"
        mixed = jax.nn.dot_product_attention(q, k, v, is_causal=True, implementation=kernel)
        x = dense(c.hidden, (2, 3, 4), name="out")(mixed.reshape(*qkv.shape[:3], group, -1))

        x, stream = Norm(c, ops, name="second_norm")(x, stream)
        if not c.experts:
            gate_up = weights("gate_up", c.hidden, 2, c.width)
            return ops.mlp(x, gate_up, weights("down", c.width, c.hidden)), stream, 0
        logits = jnp.float32(x @ weights("router", c.hidden, c.experts))
        ids, shares = ops.route(logits, c.choices)
        gate_up = weights("experts_gate_up", c.experts, c.hidden, 2, c.width)
        down = weights("experts_down", c.experts, c.width, c.hidden)
        chosen = jax.nn.one_hot(ids, c.experts).mean((0, 1, 2))
        balance = c.experts * (chosen * jax.nn.softmax(logits).mean((0, 1))).sum()
        return ops.experts(x, ids, shares, gate_up, down), stream, balance


class Decoder(nn.Module):
    config: Config
    ops: Ops

    @nn.compact
    def __call__(self, rows: jax.Array) -> tuple[jax.Array, jax.Array]:
        """What to minimise, and the mean loss of each row's tokens after its first."""
        c, stream, balance = self.config, None, 0
        embedding = self.param("embedding", INIT, (c.vocabulary, c.hidden))
        x = lax.with_sharding_constraint(embedding, P("tensor"))[rows[:, :-1]].astype(BF16)
        for at in range(c.layers):
            x, stream, own = Block(c, self.ops, name=f"layer{at}")(x, stream)
            balance += own / c.layers
        head = embedding if c.tied else self.param("head", INIT, embedding.shape)
        x, _ = Norm(c, self.ops, name="norm")(x, stream)
        loss = self.ops.loss(x, head.astype(BF16), rows[:, 1:]).mean()
        return loss + BALANCE * balance, loss
