"""The record of `fp8`."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_ext import fp8
from jax_ext._testing.case import Case, by_sides, gemm_flops
from jax_ext._testing.cases.matmul import K, M, N
from jax_ext._testing.cases.ragged_dot import GROUPS, SIZES, in_groups
from jax_ext._testing.check import Comparison, Needs, gradients, whole_operands

ROWS, WEIGHTS = (1, 128), (128, 128)  # The blocks that share a scale.


def dequantized(values: Any, scales: Any, block: Sequence[int]) -> np.ndarray:
    spread = np.repeat(np.repeat(scales, block[0], -2), block[1], -1)
    return np.float32(values) * spread[..., : values.shape[-2], : values.shape[-1]]


def _factors(*parts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    return dequantized(parts[0], parts[1], ROWS), dequantized(parts[2], parts[3], WEIGHTS).mT


def _in_bfloat16(values: jax.Array, scales: jax.Array) -> jax.Array:
    blocks = values.reshape(scales.shape[0], -1, scales.shape[1], 128).astype(jnp.float32)
    return (blocks * scales[:, None, :, None]).astype(jnp.bfloat16).reshape(values.shape)


def _with_exact_scales(operands: Sequence[np.ndarray], random: np.random.Generator) -> Any:
    x, w = operands
    blocks = (M, -(-K // 128)), (*w.shape[1:-2], -(-N // 128), -(-K // 128))
    x_powers, w_powers = whole_operands(len(x), *blocks, dtype=np.float32)(random)
    return [x, 2**x_powers, w, 2**w_powers]


def cases(ranks: int) -> Iterator[Case]:
    quantize = Comparison(
        fp8.quantize,
        whole_operands(ranks, (M, 256), dtype=np.float32, limit=7),
        # Each block has a 7, which is 448 / 64.
        lambda x: (64 * x, np.full((ranks, M, 2), 1 / 64)),
        1e-6,
    )
    draw = whole_operands(ranks, (M, K), (GROUPS, N, K), dtype=jnp.float8_e4m3fn)
    grouped = Comparison(
        lambda *parts: fp8.matmul(parts[:2], parts[2:], group_sizes=SIZES),
        lambda random: _with_exact_scales(draw(random), random),
        lambda *parts: in_groups(*_factors(*parts)),
    )
    # Such small whole numbers survive quantising.
    trained = Comparison(
        gradients(functools.partial(fp8.einsum, "mk,kn->mn", power_of_two=True)),
        whole_operands(ranks, (M, K), (K, N), (M, N), dtype=np.float32),
        lambda x, w, dy: (dy @ w.mT, x.mT @ dy),
    )
    yield Case(
        "fp8",
        Needs.DEVICE,
        ours=lambda *parts: fp8.matmul(parts[:2], parts[2:]),
        plain=lambda *parts: _in_bfloat16(*parts[:2]) @ _in_bfloat16(*parts[2:]).T,
        baseline="dequantise both to bfloat16, then jnp.matmul",
        expect=lambda *parts: np.matmul(*_factors(*parts)),
        shapes=lambda m, n, k: [(m, k), (n, k)],
        checked={"matmul": (M, N, K)},
        timed=by_sides((4096, 4096, 7168), (16, 7168, 16384)),
        flops=gemm_flops,
        dtype=jnp.float8_e4m3fn,
        variants={"quantize": quantize, "grouped": grouped, "gradients": trained},
        complete_checked=_with_exact_scales,
        complete_timed=lambda xw, _: [*fp8.quantize(xw[0]), *fp8.quantize(xw[1], WEIGHTS)],
    )
