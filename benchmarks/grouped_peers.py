"""Other libraries' grouped products. Each pass is a function of (x, w, dy, sizes)."""

import functools
import importlib.util
from collections.abc import Callable
from typing import Any

import jax
import torch
from jax.experimental.pallas.ops.gpu import ragged_dot_mgpu, transposed_ragged_dot_mgpu

from jax_ext._testing.check import gradients

type Pass = Callable[[Any, Any, Any, Any], Any]

PASSES = ("forward", "dx", "dw")


def differentiated(product: Callable[..., jax.Array]) -> dict[str, Pass]:
    def gradient(which: int) -> Pass:
        return lambda x, w, dy, sizes: gradients(product)(x, w, sizes, dy)[which]

    return {
        "forward": lambda x, w, _, sizes: product(x, w, sizes),
        "dx": gradient(0),
        "dw": gradient(1),
    }


def with_tokamax() -> dict[str, Pass] | None:
    """With its default settings. It needs JAX 0.12."""
    if not importlib.util.find_spec("tokamax"):
        return None
    return differentiated(importlib.import_module("tokamax").ragged_dot)


def with_pallas(block_m: int, block_n: int, stages: int) -> dict[str, Pass]:
    """JAX's example kernels. They take only sides that their blocks divide."""
    tuning: dict[str, Any] = {
        "block_m": block_m,
        "block_n": block_n,
        "block_k": 64,
        "max_concurrent_steps": stages,
        "grid_block_n": 8,
    }
    rows = functools.partial(ragged_dot_mgpu.ragged_dot, **tuning)
    outer = functools.partial(transposed_ragged_dot_mgpu.transposed_ragged_dot, **tuning)
    return {
        "forward": lambda x, w, _, sizes: rows(lhs=x, rhs=w, group_sizes=sizes),
        "dx": lambda _, w, dy, sizes: rows(lhs=dy, rhs=w, group_sizes=sizes, transpose_rhs=True),
        "dw": lambda x, _, dy, sizes: outer(lhs=x, rhs=dy, group_sizes=sizes),
    }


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
