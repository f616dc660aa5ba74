"""The record of `moe`."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_ext import moe
from jax_ext._testing.case import Case, Size
from jax_ext._testing.cases.gated_matmul import plain_gated
from jax_ext._testing.check import Comparison, Needs, gradients, whole_operands

_TOLERANCE = 2**-7
# Tokens, hidden size, width, experts and choices.
_CHECKED, _TIMED = (300, 136, 72, 4, 2), (4096, 2048, 768, 16, 4)


def _shapes(tokens: int, hidden: int, width: int, experts: int, k: int) -> list[Size]:
    inwards, outwards = (experts, hidden, width), (experts, width, hidden)
    return [(tokens, hidden), (tokens, k), inwards, inwards, outwards]


def _ours(x: Any, weights: Any, *rest: Any, **options: Any) -> jax.Array:
    return moe.experts(x, rest[3], weights, *rest[:3], **options)


def _plain(x: Any, weights: Any, w_gate: Any, w_up: Any, w_down: Any, ids: Any) -> jax.Array:
    order, sizes = jnp.argsort(ids.ravel()), jnp.bincount(ids.ravel(), length=len(w_down))
    hidden = plain_gated(x[order // ids.shape[1]], w_gate, w_up, group_sizes=sizes)
    rows = lax.ragged_dot(hidden, w_down, sizes)[jnp.argsort(order)]
    return jnp.einsum("tk,tkh->th", weights, rows.reshape(*ids.shape, -1))


def _with_ids(operands: Sequence[np.ndarray], random: np.random.Generator) -> list[np.ndarray]:
    """Some are padding."""
    ids = random.integers(-1, operands[2].shape[1], operands[1].shape, np.int32)
    return [*operands[:5], ids, *operands[5:]]


def _through_all(*operands: np.ndarray) -> tuple[np.ndarray, ...]:
    """Each expert's gate, up and share of each token; and which choices are whose."""
    x, weights, w_gate, w_up, _, ids = operands
    is_chosen = ids[:, None] == np.arange(w_gate.shape[1])[:, None, None]
    shares = (is_chosen * weights[:, None]).sum(-1, keepdims=True)
    return x[:, None] @ w_gate, x[:, None] @ w_up, shares, is_chosen


def _expect(*operands: np.ndarray, factor: Any = np.positive) -> np.ndarray:
    gate, up, shares, _ = _through_all(*operands)
    hidden = gate * (1 + np.tanh(gate / 2)) / 2 * up
    return (factor(shares * hidden) @ factor(operands[4])).sum(1)


def _expect_relu_gradients(*operands: np.ndarray, factor: Any = np.positive) -> Any:
    (x, _, w_gate, w_up, w_down, _, g), (gate, up, shares, is_chosen) = (
        operands,
        _through_all(*operands[:6]),
    )
    hidden, unweighted = gate.clip(0) * up, g[:, None] @ w_down.mT
    d_gate, d_up = shares * unweighted * up * (gate > 0), shares * unweighted * gate.clip(0)
    x, w_gate, w_up, g, d_gate, d_up = map(factor, (x, w_gate, w_up, g, d_gate, d_up))
    return (
        (d_gate @ w_gate.mT + d_up @ w_up.mT).sum(1),
        (is_chosen * factor(unweighted * hidden).sum(-1, keepdims=True)).sum(1),
        x[:, None].mT @ d_gate,
        x[:, None].mT @ d_up,
        factor(shares * hidden).mT @ g[:, None],
    )


def cases(ranks: int) -> Iterator[Case]:
    draw = whole_operands(ranks, *_shapes(*_CHECKED), _CHECKED[:2])
    backward = Comparison(
        gradients(functools.partial(_ours, activation="relu")),
        lambda random: _with_ids(draw(random), random),
        _expect_relu_gradients,
        _TOLERANCE,
        functools.partial(_expect_relu_gradients, factor=abs),
    )
    route = Comparison(
        lambda logits: moe.route(logits, 8).expert_ids,
        whole_operands(ranks, (300, 100), limit=20),
        lambda logits: np.argsort(-logits, stable=True)[..., :8],
    )
    yield Case(
        "moe",
        Needs.DEVICE,
        ours=_ours,
        plain=_plain,
        baseline="lax.ragged_dot between a sort, gathers and a sum",
        expect=_expect,
        shapes=_shapes,
        checked={"experts": _CHECKED},
        timed={"{}x{}x{}, {} experts, top {}".format(*_TIMED): _TIMED},
        timed_gradients=[_TIMED],
        flops=lambda tokens, hidden, width, _, k: 6 * tokens * hidden * width * k,
        tolerance=_TOLERANCE,
        magnitudes=functools.partial(_expect, factor=abs),
        variants={"gradients": backward, "route": route},
        complete_checked=_with_ids,
        complete_timed=lambda arrays, key: [
            *arrays,
            jax.random.randint(key, arrays[1].shape, 0, len(arrays[2])),
        ],
    )
