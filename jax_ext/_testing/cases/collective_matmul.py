"""The records of `all_gather_matmul` and `matmul_psum_scatter`."""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax import lax

import jax_ext
from jax_ext._testing.case import Case, by_sides, gemm_flops
from jax_ext._testing.check import AXIS, BF16, Comparison, Needs, gradients, whole_operands

_ROWS, _N, _K = 150, 264, 200  # The rows are one rank's.


def gather(x: jax.Array, w: jax.Array, axes: Any = AXIS) -> jax.Array:
    return jax_ext.all_gather_matmul(x, w, axes)


def scatter(x: jax.Array, w: jax.Array, axes: Any = AXIS) -> jax.Array:
    return jax_ext.matmul_psum_scatter(x, w, axes)


def plain_gather(x: jax.Array, w: jax.Array) -> jax.Array:
    return lax.all_gather(x, AXIS, tiled=True) @ w


def plain_scatter(x: jax.Array, w: jax.Array) -> jax.Array:
    return lax.psum_scatter(x @ w, AXIS, tiled=True)


def _products(x: np.ndarray, w: np.ndarray) -> Any:
    wide = [np.float32(a) @ np.float32(b) for a, b in zip(x, w, strict=True)]
    return np.array(wide).astype(x.dtype)


def expect_gathered(x: np.ndarray, w: np.ndarray) -> np.ndarray:
    return _products(np.stack([np.concatenate(x)] * len(x)), w)


def expect_scattered(x: np.ndarray, w: np.ndarray) -> np.ndarray:
    """Each rank's term is rounded to the dtype of `x`."""
    return np.stack(np.split(_products(x, w).astype(np.float32).sum(0).astype(x.dtype), len(x)))


def cases(ranks: int) -> Iterator[Case]:
    m = ranks * _ROWS
    backward = Comparison(
        gradients(gather),
        whole_operands(ranks, (_ROWS, _K), (_K, _N), (m, _N)),
        lambda x, w, g: (expect_scattered(g.astype(BF16), w.mT), np.concatenate(x).T @ g),
    )
    yield Case(
        "all_gather_matmul",
        Needs.FUSION,
        ours=gather,
        plain=plain_gather,
        baseline="lax.all_gather(x) @ w",
        expect=expect_gathered,
        shapes=lambda m, n, k: [(m // ranks, k), (k, n)],
        checked={"forward": (m, _N, _K)},
        timed=by_sides((ranks * 1024, 3584, 8192)),
        flops=gemm_flops,
        variants={"gradients": backward},
    )
    backward = Comparison(
        gradients(scatter),
        whole_operands(ranks, (m, _K), (_K, _N), (_ROWS, _N)),
        lambda x, w, g: (expect_gathered(g, w.mT), x.mT @ np.concatenate(g)),
    )
    yield Case(
        "matmul_psum_scatter",
        Needs.FUSION,
        ours=scatter,
        plain=plain_scatter,
        baseline="lax.psum_scatter(x @ w)",
        expect=lambda x, w: expect_scattered(x.astype(BF16), w),
        shapes=lambda m, n, k: [(m, k), (k, n)],
        checked={"forward": (m, _N, _K)},
        timed=by_sides((ranks * 1024, 8192, 3584)),
        flops=gemm_flops,
        variants={"gradients": backward},
    )
