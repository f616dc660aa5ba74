"""Other libraries' grouped products. Each pass is a function of (x, w, dy, sizes)."""

import importlib.util
from collections.abc import Callable
from typing import Any

import jax
import torch

from jax_ext._testing.check import gradients
from jax_ext._testing.decoder import ops

type Pass = Callable[[Any, Any, Any, Any], Any]

PASSES = ("forward", "dx", "dw")
PALLAS_SETTINGS = [(128, 128, 6), (128, 192, 4), (192, 128, 4), (64, 256, 4), (128, 64, 6)]


def differentiated(product: Callable[..., jax.Array]) -> dict[str, Pass]:
    def gradient(which: int) -> Pass:
        return lambda x, w, dy, sizes: gradients(product)(x, w, sizes, dy)[which]

    return {
        "forward": lambda x, w, _, sizes: product(x, w, sizes),
        "dx": gradient(0),
        "dw": gradient(1),
    }


def with_tokamax() -> dict[str, Pass] | None:
    """With its default settings."""
    if not importlib.util.find_spec("tokamax"):
        return None
    return differentiated(importlib.import_module("tokamax").ragged_dot)


def with_pallas(block_m: int, block_n: int, stages: int) -> dict[str, Pass]:
    blocks = {"block_m": block_m, "block_n": block_n, "max_concurrent_steps": stages}
    return dict(zip(PASSES, ops.pallas_passes(**ops.PALLAS | blocks), strict=True))


# These take tensors, and the groups' ends. Their gradients are the calls that autograd makes.
WITH_TORCH: dict[str, Pass] = {
    "forward": lambda x, w, _, ends: torch._grouped_mm(x, w, ends),
    "dx": lambda _, w, dy, ends: torch._grouped_mm(dy, w.mT, ends),
    "dw": lambda x, _, dy, ends: torch._grouped_mm(x.T, dy, ends),
}

# The same arithmetic with one group's weights for all rows, by cuBLAS.
DENSE: dict[str, Pass] = {
    "forward": lambda x, w, *_: x @ w[0],
    "dx": lambda _, w, dy, __: dy @ w[0].T,
    "dw": lambda x, _, dy, __: x.T @ dy,
}
