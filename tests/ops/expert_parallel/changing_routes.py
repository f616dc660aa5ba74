"""Many steps of dispatch and combine in one program, each with new routing and random delays."""

import jax.numpy as jnp
import numpy as np
from distributed.mixed_calls import dawdle, noise
from jax import lax

import jax_ext
from jax_ext import moe

_HELD, _K, _HIDDEN = 2, 3, 264
# Tokens, tuning and capacity: in one trip, direct, with drops, and in one trip of several stages.
_WAYS = [
    (21, {}, None),
    (21, {"push_tokens": 0}, None),
    (40, {}, 30),
    (128, {"max_blocks": 1}, None),
]


def _wrong_in_step(seed):
    size, rank = lax.axis_size("x"), lax.axis_index("x")

    def late(x, salt):
        return dawdle(x, jnp.uint32(40 * (noise(seed + salt, size, 2)[rank] == 2).all()))

    for at, (tokens, tuning, capacity) in enumerate(_WAYS):
        x = noise(seed + at, size, tokens, _HIDDEN).astype(jnp.bfloat16)
        digits = noise(seed + 10 + at, 3, size, tokens, _K) + 1
        # The spread changes from step to step, down to one expert for all.
        spread = 1 + (seed // 1000 % (size * _HELD + 1)).astype(np.int32)
        ids = (digits[0] + 4 * digits[1] + 16 * digits[2]) % (spread + 1) - 1
        weights = jnp.float32(ids) + 2
        with jax_ext.collective_tuning(**tuning):
            sent = moe.dispatch(
                late(x[rank], 20 + at),
                ids[rank],
                weights[rank],
                size * _HELD,
                "x",
                capacity=capacity,
            )
        is_own = (sent.expert_ids >= 0) & (sent.sources[:, None] >= 0)
        yield (sent.x != x.reshape(-1, _HIDDEN)[sent.sources] * (sent.sources[:, None] >= 0)).sum()
        shares = jnp.where(is_own, sent.weights - sent.expert_ids - rank * _HELD, 0).sum(1)
        y = moe.combine(late(sent.x * shares[:, None].astype(x.dtype), 30 + at), sent)
        is_sent = (ids[rank] >= 0) & (ids[rank] < size * _HELD) & (sent.dropped_ids < 0)
        yield (y != x[rank] * 2 * is_sent.sum(1, keepdims=True).astype(x.dtype)).sum()
        yield 0 if capacity else sent.dropped


def wrong_elements(seed, *, steps):
    def step(number, wrong):
        return wrong + sum(_wrong_in_step((seed * steps + number.astype(np.uint32)) * 1000))

    return lax.fori_loop(0, steps, step, 0)
