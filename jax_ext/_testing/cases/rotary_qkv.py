"""`rotary_qkv`'s record."""

from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
import numpy as np

import jax_ext
from jax_ext._testing.case import Case, by_sides
from jax_ext._testing.cases.psum_rms_norm import EPS, normalised
from jax_ext._testing.check import Needs

KV_HEADS = 2
_CHECKED, _TIMED = (300, 7, 96), (16384, 40, 128)


def _steps(qkv: Any) -> tuple[np.ndarray, np.ndarray]:
    tokens, _, size = jnp.asarray(qkv).shape[-3:]
    return np.arange(tokens, dtype=np.int32), np.float32(1e4 ** -np.linspace(0, 1, size // 2))


def _ours(qkv: Any, *weights: Any) -> Any:
    return jax_ext.rotary_qkv(qkv, *_steps(qkv), kv_heads=KV_HEADS, norm_weights=weights, eps=EPS)


def _written_out(xp: Any, qkv: Any, *weights: Any) -> tuple[Any, ...]:
    angles = xp.outer(*_steps(qkv))[:, None]
    *pair, values = xp.split(qkv, [qkv.shape[-2] - n * KV_HEADS for n in (2, 1)], -2)

    def turned(x: Any, weight: Any) -> Any:
        x = normalised(x.astype(np.float32), weight[..., None, None, :], lambda y: y**-0.5)
        (a, b), cos, sin = xp.split(x, 2, -1), xp.cos(angles), xp.sin(angles)
        return xp.concatenate([a * cos - b * sin, b * cos + a * sin], -1).astype(qkv.dtype)

    return *map(turned, pair, weights), values


def cases(ranks: int) -> Iterator[Case]:
    yield Case(
        "rotary_qkv",
        Needs.DEVICE,
        ours=_ours,
        plain=lambda *operands: _written_out(jnp, *operands),
        baseline="the split, the norms and the rotation, as XLA fuses them",
        expect=lambda *operands: _written_out(np, *operands),
        shapes=lambda tokens, heads, size: [(tokens, heads, size), (size,), (size,)],
        checked={"with norms": _CHECKED},
        timed=by_sides(_TIMED),
        timed_gradients=[_TIMED],
        limit=9,
        tolerance=2**-7,
    )
