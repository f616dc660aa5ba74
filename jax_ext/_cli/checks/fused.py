"""Checks of the fused operations."""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

import jax_ext
from jax_ext._cli.checks.check import (
    Check,
    Comparison,
    Needs,
    gradients,
    rounded,
    whole_numbers,
)
from jax_ext._cli.checks.collectives import REDUCED_BYTES
from jax_ext._cli.job import AXIS

M, N, K = 150, 264, 200  # M is one rank's rows.
_WIDTH, _EPS = 2048, 0.5
_LONGEST_SLICE, _ROW = 40, 264


def checks(ranks: int) -> Iterator[Check]:
    def check(name: str, case: str, *comparison: Any) -> Check:
        return Check((name,), case, Needs.FUSION, Comparison(*comparison).back_to_back())

    def gather(x: jax.Array, w: jax.Array) -> jax.Array:
        return jax_ext.all_gather_matmul(x, w, AXIS)

    def scatter(x: jax.Array, w: jax.Array) -> jax.Array:
        return jax_ext.matmul_psum_scatter(x, w, AXIS)

    name, shapes = "all_gather_matmul", [(M, K), (K, N)]
    yield check(name, "forward", gather, whole_numbers(ranks, *shapes), _gathered)
    yield check(
        name,
        "gradients",
        gradients(gather),
        whole_numbers(ranks, *shapes, (ranks * M, N)),
        lambda x, w, g: (_scattered(g, w.mT), np.concatenate(x).T @ g),
    )
    name, shapes = "matmul_psum_scatter", [(ranks * M, K), (K, N)]
    yield check(name, "forward", scatter, whole_numbers(ranks, *shapes), _scattered)
    yield check(
        name,
        "gradients",
        gradients(scatter),
        whole_numbers(ranks, *shapes, (M, N)),
        lambda x, w, g: (_gathered(g, w.mT), x.mT @ np.concatenate(g)),
    )

    for case, size in REDUCED_BYTES.items():
        rows = size // (2 * _WIDTH), _WIDTH
        yield check(
            "psum_rms_norm",
            case,
            lambda x, residual, weight: jax_ext.psum_rms_norm(x, residual, weight, AXIS, eps=_EPS),
            whole_numbers(ranks, rows, rows, (_WIDTH,), limit=9),
            _normed,
            2**-6,
        )

    def ragged_inputs(random: np.random.Generator) -> list[np.ndarray]:
        rows = ranks * _LONGEST_SLICE, _ROW
        sizes = random.integers(0, _LONGEST_SLICE + 1, (ranks, ranks))  # By sender and receiver.
        slices = np.array([sizes.cumsum(1) - sizes, sizes, sizes.cumsum(0) - sizes, sizes.T], "i")
        return [*whole_numbers(ranks, rows, rows, rows, limit=100)(random), *slices]

    yield check("ragged_all_to_all", "with its gradient", _send, ragged_inputs, _sent)


def _gathered(x: np.ndarray, w: np.ndarray) -> np.ndarray:
    return np.concatenate(x) @ w


def _scattered(x: np.ndarray, w: np.ndarray) -> np.ndarray:
    return np.stack(np.split(rounded(x @ w).sum(0), len(x)))


def _normed(x: np.ndarray, residual: np.ndarray, weight: np.ndarray) -> Any:
    rows = x.sum(0) + residual
    return rows / np.sqrt(np.square(rows).mean(-1, keepdims=True) + _EPS) * weight[:, None], rows


def _send(operand: jax.Array, output: jax.Array, g: jax.Array, *slices: jax.Array) -> Any:
    sent, backward = jax.vjp(
        lambda rows: jax_ext.ragged_all_to_all(rows, output, *slices, axis_name=AXIS), operand
    )
    return sent, *backward(g)


def _sent(operand: np.ndarray, output: np.ndarray, g: np.ndarray, *slices: np.ndarray) -> Any:
    sent, gradient = output.copy(), np.zeros_like(operand)
    for sender, receiver in np.ndindex(slices[0].shape):
        start, size, place, _ = (vector[sender, receiver] for vector in slices)
        here, there = np.s_[sender, start : start + size], np.s_[receiver, place : place + size]
        sent[there], gradient[here] = operand[here], g[there]
    return sent, gradient
