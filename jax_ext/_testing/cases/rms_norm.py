"""`rms_norm`'s record."""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np
from jax import lax

import jax_ext
from jax_ext._testing.case import Case, by_sides
from jax_ext._testing.cases.psum_rms_norm import EPS, normalised
from jax_ext._testing.check import Comparison, Needs, gradients, whole_operands

_CHECKED, _TIMED = (300, 1000), (8192, 4096)


def _ours(x: Any, residual: Any, weight: Any) -> jax.Array:
    return jax_ext.rms_norm(x, weight, residual=residual, eps=EPS)[0]


def _plain(x: Any, residual: Any, weight: Any) -> jax.Array:
    return normalised((x + residual).astype(np.float32), weight, lax.rsqrt).astype(x.dtype)


def _expect_gradients(x: Any, residual: Any, weight: Any, g: Any) -> tuple[np.ndarray, ...]:
    scale = (((x + residual) ** 2).mean(-1, keepdims=True) + EPS) ** -0.5
    unit, weighted = (x + residual) * scale, g * weight[:, None]
    of_rows = scale * (weighted - unit * (weighted * unit).mean(-1, keepdims=True))
    return of_rows, of_rows, (g * unit).sum(1)


def cases(ranks: int) -> Iterator[Case]:
    def shapes(rows: int, width: int) -> list[tuple[int, ...]]:
        return [(rows, width), (rows, width), (width,)]

    draw = whole_operands(ranks, *shapes(*_CHECKED), _CHECKED, limit=9)
    yield Case(
        "rms_norm",
        Needs.DEVICE,
        ours=_ours,
        plain=_plain,
        baseline="the sum and the norm, as XLA fuses them",
        expect=lambda x, residual, w: normalised(x + residual, w[:, None], lambda y: y**-0.5),
        shapes=shapes,
        checked={"forward": _CHECKED},
        timed=by_sides(_TIMED),
        timed_gradients=[_TIMED],
        limit=9,
        tolerance=2**-7,
        variants={"gradients": Comparison(gradients(_ours), draw, _expect_gradients, 2**-7)},
    )
