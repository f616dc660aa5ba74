"""Checks of the matrix products. Every device multiplies operands of its own."""

from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_ext
from jax_ext._cli.checks.check import Check, Comparison, Needs, gradients, rounded, whole_numbers

# Sides that end inside a tile, and groups that are empty, small, and leave rows over.
M, N, K = 300, 520, 328
SIZES = np.array([3, 0, 170, 100], np.int32)
GROUPS = len(SIZES)
_GROUP_OF_ROW = np.searchsorted(SIZES.cumsum(), np.arange(M), side="right")
_MEMBERS = np.equal.outer(np.arange(GROUPS), _GROUP_OF_ROW)[..., None]
_GATED_TOLERANCE = 2**-5
_FP8 = np.dtype(jnp.float8_e4m3fn)


def checks(ranks: int) -> Iterator[Check]:
    def check(name: str, case: str, *comparison: Any) -> Check:
        return Check((name,), case, Needs.DEVICE, Comparison(*comparison))

    def matmul(a: jax.Array, b: jax.Array) -> jax.Array:
        return jax_ext.matmul(a, b)

    def ragged_dot(x: jax.Array, w: jax.Array) -> jax.Array:
        return jax_ext.ragged_dot(x, w, SIZES)

    def gated(*operands: jax.Array, **options: Any) -> jax.Array:
        return jax_ext.gated_matmul(*operands, **options)

    for m, n, k in [(M, N, K), (16, 512, 4096), (2048, 2304, 128)]:
        inputs = whole_numbers(ranks, (m, k), (k, n))
        yield check("matmul", f"{m}x{n}x{k}", matmul, inputs, np.matmul)
    inputs = whole_numbers(ranks, (M, K), (K, N), (M, N), dtype=np.float16)
    yield check(
        "matmul", "gradients", gradients(matmul), inputs, lambda a, b, g: (g @ b.mT, a.mT @ g)
    )

    grouped = (M, K), (GROUPS, K, N)
    yield check("ragged_dot", "forward", ragged_dot, whole_numbers(ranks, *grouped), _grouped)
    yield check(
        "ragged_dot",
        "gradients",
        gradients(ragged_dot),
        whole_numbers(ranks, *grouped, (M, N)),
        lambda x, w, g: (_grouped(g, w.mT), (x[:, None] * _MEMBERS).mT @ g[:, None]),
    )

    dense = (M, K), (K, N), (K, N)
    yield check(
        "gated_matmul",
        "forward",
        gated,
        whole_numbers(ranks, *dense),
        lambda x, w_gate, w_up: x @ w_gate * _sigmoid(x @ w_gate) * (x @ w_up),
        _GATED_TOLERANCE,
    )
    inputs = whole_numbers(ranks, *dense, (M, N))
    yield check(
        "gated_matmul", "gradients", gradients(gated), inputs, _gated_gradients, _GATED_TOLERANCE
    )
    yield check(
        "gated_matmul",
        "grouped",
        lambda *operands: gated(*operands, activation="relu", group_sizes=SIZES),
        whole_numbers(ranks, *grouped, grouped[1]),
        lambda x, w_gate, w_up: rounded(_grouped(x, w_gate)).clip(0) * rounded(_grouped(x, w_up)),
    )

    def in_fp8(random: np.random.Generator, *groups: int) -> list[np.ndarray]:
        x, w = whole_numbers(ranks, (M, K), (*groups, N, K), dtype=_FP8)(random)
        blocks = (M, -(-K // 128)), (*groups, -(-N // 128), -(-K // 128))
        x_powers, w_powers = whole_numbers(ranks, *blocks, dtype=np.float32)(random)
        return [x, 2**x_powers, w, 2**w_powers]

    yield check(
        "fp8",
        "quantize",
        lambda x: jax_ext.fp8.quantize(x),
        whole_numbers(ranks, (M, 256), dtype=np.float32, limit=7),
        # Each block has a 7, which is 448 / 64.
        lambda x: (64 * x, np.full((ranks, M, 2), 1 / 64)),
        1e-6,
    )
    yield check(
        "fp8",
        "matmul",
        lambda *parts: jax_ext.fp8.matmul(parts[:2], parts[2:]),
        in_fp8,
        lambda *parts: _scaled(parts[:2], 1) @ _scaled(parts[2:], 128).mT,
    )
    yield check(
        "fp8",
        "grouped",
        lambda *parts: jax_ext.fp8.matmul(parts[:2], parts[2:], group_sizes=SIZES),
        lambda random: in_fp8(random, GROUPS),
        lambda *parts: _grouped(_scaled(parts[:2], 1), _scaled(parts[2:], 128).mT),
    )


def _grouped(x: np.ndarray, w: np.ndarray) -> np.ndarray:
    return ((x[:, None] * _MEMBERS) @ w).sum(1)


def _sigmoid(x: np.ndarray) -> np.ndarray:
    return (1 + np.tanh(x / 2)) / 2


def _gated_gradients(x: np.ndarray, w_gate: np.ndarray, w_up: np.ndarray, g: np.ndarray) -> Any:
    gate, up = x @ w_gate, x @ w_up
    sigmoid = _sigmoid(gate)
    d_gate, d_up = g * up * sigmoid * (1 + gate * (1 - sigmoid)), g * gate * sigmoid
    return d_gate @ w_gate.mT + d_up @ w_up.mT, x.mT @ d_gate, x.mT @ d_up


def _scaled(parts: Sequence[np.ndarray], block_rows: int) -> np.ndarray:
    values, scales = parts
    rows, columns = values.shape[-2:]
    return values * scales.repeat(block_rows, -2).repeat(128, -1)[..., :rows, :columns]
