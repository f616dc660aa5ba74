"""`psum_rms_norm`'s record."""

from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jax_ext
from jax_ext._testing.case import Case, by_sides
from jax_ext._testing.cases.collectives import REDUCED_KIB, in_words
from jax_ext._testing.check import AXIS, Needs

EPS = 0.5  # So large that a check notices it.
TIMED_ROWS = [1, 32, 1024]


def norm(x: jax.Array, residual: jax.Array, weight: jax.Array, axes: Any = AXIS) -> Any:
    return jax_ext.psum_rms_norm(x, residual, weight, axes, eps=EPS)


def normalised(rows: Any, weight: Any, rsqrt: Callable[[Any], Any]) -> Any:
    return rows * rsqrt((rows**2).mean(-1, keepdims=True) + EPS) * weight


def plain_norm(x: jax.Array, residual: jax.Array, weight: jax.Array) -> Any:
    rows = lax.psum(x, AXIS) + residual
    return normalised(rows.astype(np.float32), weight, lax.rsqrt).astype(x.dtype), rows


def expect_norm(x: np.ndarray, residual: np.ndarray, weight: np.ndarray) -> Any:
    total = x.astype(np.float32).sum(0).astype(x.dtype).astype(np.float32)
    rows = (total + residual.astype(np.float32)).astype(jnp.result_type(x, residual))
    scales = weight.astype(np.float64).reshape(len(x), *[1] * (x.ndim - 2), -1)
    return normalised(rows.astype(np.float64), scales, lambda y: y**-0.5).astype(x.dtype), rows


def cases(ranks: int) -> Iterator[Case]:
    yield Case(
        "psum_rms_norm",
        Needs.FUSION,
        ours=norm,
        plain=plain_norm,
        baseline="lax.psum, then the residual and the norm",
        expect=expect_norm,
        shapes=lambda rows, width: [(rows, width), (rows, width), (width,)],
        checked={in_words(kib): (kib // 4, 2048) for kib in REDUCED_KIB},
        timed=by_sides(*((rows, 8192) for rows in TIMED_ROWS)),
        limit=9,
        tolerance=2**-6,
    )
