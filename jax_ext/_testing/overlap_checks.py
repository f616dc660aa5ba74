"""Checks of the calls that run on the side stream, and of those that take several arrays."""

from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

import jax_ext
from jax_ext._testing.cases import collectives
from jax_ext._testing.check import AXIS, Check, Comparison, Needs, on_each, whole_operands

_SIDE = 64


def checks(ranks: int) -> Iterator[Check]:
    cases = [*collectives.cases(ranks)]
    # The largest size of each, which for a copy takes the kernel with TMA.
    shapes = [case.shapes(*[*case.checked.values()][-1])[0] for case in cases]

    def started(w: jax.Array, *arrays: jax.Array) -> Any:
        futures = [jax_ext.start(case.ours, x) for case, x in zip(cases, arrays, strict=True)]
        # A call on the program's own stream, while those run.
        product = jax_ext.psum(w @ w, AXIS) @ w
        return product, [future.done() for future in futures]

    def expect(w: np.ndarray, *arrays: np.ndarray) -> Any:
        return (w @ w).sum(0) @ w, [case.expect(x) for case, x in zip(cases, arrays, strict=True)]

    operands = whole_operands(ranks, (_SIDE, _SIDE), *shapes, dtype=np.float32)
    names = "start", "Future", *(f"{case.name}_start" for case in cases)
    yield Check(names, "beside products", Needs.PEERS, Comparison(started, operands, expect, 1e-6))

    def gradients(*arrays: jax.Array) -> Any:
        shared = [np.zeros(x.shape, x.dtype) for x in arrays]
        return jax.vjp(lambda xs: jax_ext.pvary(xs, AXIS), shared)[1]([*arrays])

    summed = Comparison(
        gradients,
        whole_operands(ranks, (3,), (1000,), (7, 9), limit=9),
        lambda *arrays: [on_each(ranks, x.sum(0)) for x in arrays],
    )
    yield Check(("pvary",), "gradients of three arrays", Needs.PEERS, summed)
