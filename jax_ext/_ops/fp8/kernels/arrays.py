"""Quantised arrays as the kernels take and make them: see ffi/kernels/fp8/patch.cuh."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_ext._base.numerics import ceil_div
from jax_ext._gemm import launch as gemm
from jax_ext._kernel.buffer import Buffer
from jax_ext._ops.fp8.formats import BLOCK, E4M3, OF_ROWS, Block, Scaled, scales_shape

_BFLOAT16 = np.dtype(jnp.bfloat16)


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ByTokens:
    """Values of shape (blocks, features, 128), and bfloat16 scales. Unused blocks are unwritten."""

    values: Any
    scales: Any
    rows: int = dataclasses.field(metadata={"static": True})


def aligned(x: Scaled) -> Scaled:
    return Scaled(gemm.with_aligned_rows(x.values), x.scales)


def trimmed(x: Scaled | None, columns: int) -> Any:
    return x and Scaled(x.values[..., :columns], x.scales)


def new_scaled(shape: tuple[int, ...], block: Block = OF_ROWS) -> Scaled:
    values = Buffer((*shape[:-1], gemm.aligned(shape[-1], E4M3)), E4M3)
    return Scaled(values, Buffer(scales_shape(shape, block), np.float32))


def new_by_tokens(rows: int, features: int, held: int) -> ByTokens:
    blocks = ceil_div(rows, BLOCK) + held - 1
    scales = Buffer((blocks, gemm.aligned(features, _BFLOAT16)), _BFLOAT16)
    return ByTokens(Buffer((blocks, features, BLOCK), E4M3), scales, rows)


def fields(x: Scaled | ByTokens | None) -> tuple[object, ...]:
    """A kernel's `ByRows` or `ByTokens`."""
    if x is None:
        return None, None, 0, 0
    side = x.values.shape[1 if isinstance(x, ByTokens) else -1]
    return x.values, x.scales, side, x.scales.shape[-1]
