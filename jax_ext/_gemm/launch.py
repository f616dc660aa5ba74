"""What every GEMM's kernel takes, and how its operands reach it."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jax_ext._base.numerics import FLOATS, HALVES, DType, ceil_div
from jax_ext._gemm.config import PANEL, Tiling
from jax_ext._kernel.buffer import Buffer
from jax_ext._kernel.launch import Builtin
from jax_ext._kernel.tensor_map import TensorMap

WARP_ROWS = 16  # Of a chunk that one warp stores.


class Reading(NamedTuple):
    """How a kernel reads its operands A and B."""

    dtype: DType
    k_major: tuple[bool, bool]
    # Marking such an operand as the first to leave L2 makes it stream a tenth faster.
    read_once: tuple[bool, bool] = (False, False)
    outer_rank: int = 1  # The tensor maps' dimensions before the last two.
    is_plain_stack: bool = True
    gathers: bool = False


def launch(
    tiling: Tiling,
    reading: Reading,
    clusters: int,
    args: Sequence[object],
    outputs: object,
    **constants: object,
) -> Builtin:
    """With the constants of JAX_EXT_GEMM_CONFIG."""
    config = {
        "IN": reading.dtype,
        "TILE_M": tiling.m,
        "TILE_N": tiling.n,
        "CLUSTER_M": tiling.cluster_m,
        "CLUSTER_N": tiling.cluster_n,
        "SPLIT_K": tiling.split_k,
        "STREAM_K": tiling.stream_k > 0,
        "STAGES": tiling.stages,
        "SHARED_BYTES": tiling.shared_bytes,
        "GATHERS": reading.gathers,
        "OUTER": reading.outer_rank,
        "PLAIN_STACK": reading.is_plain_stack,
        **dict(zip(["K_MAJOR_A", "K_MAJOR_B"], reading.k_major, strict=True)),
        **dict(zip(["READ_ONCE_A", "READ_ONCE_B"], reading.read_once, strict=True)),
    }
    return Builtin(
        method=tiling.in_words,
        args=args,
        outputs=outputs,
        grid=clusters * tiling.cluster_size,
        block=128 * (tiling.consumers + 1),
        cluster=tiling.cluster_size,
        shared_memory=tiling.shared_bytes,
        constants=constants | {f"GEMM_{name}": value for name, value in config.items()},
    )


def why_no_gemm(
    operands: Sequence[jax.Array], result: DType, takes: Sequence[str] = HALVES
) -> str | None:
    # Beside one of those, the other operand may be a cotangent of any of the results' dtypes.
    dtypes = {x.dtype.name for x in operands}
    if dtypes.isdisjoint(takes) or not dtypes <= {*takes, *FLOATS}:
        others = " and ".join(sorted(dtypes.difference(takes)))
        return f"the kernel takes {' or '.join(takes)} operands, not {others}"
    if result.name not in FLOATS:
        return f"the kernel gives bfloat16, float16 or float32, not {result}"
    return why_too_long(operands)


def why_too_long(operands: Sequence[jax.Array | Buffer]) -> str | None:
    # TMA's coordinates are 32-bit, and a tile may hang over the edge.
    if max(side for x in operands for side in x.shape) > 2**31 - 1024:
        shapes = " and ".join(str(x.shape) for x in operands)
        return f"the kernel takes sides below 2**31, not {shapes}"
    return None


def aligned(columns: int, dtype: DType) -> int:
    """TMA needs each row to start on 16 bytes."""
    return columns + -columns % (16 // dtype.itemsize)


def padded_to(x: jax.Array, multiple: int) -> jax.Array:
    """With zeros at the end of each row."""
    extra = -x.shape[-1] % multiple
    return jnp.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, extra)]) if extra else x


def with_aligned_rows(x: jax.Array) -> jax.Array:
    return padded_to(x, aligned(1, x.dtype))


def divisor(value: int) -> dict[str, int]:
    """A kernel's `Divisor`. The multiplier is too large by less than a quotient could show."""
    shift = 31 + (value - 1).bit_length()
    return {"value": value, "multiplier": ceil_div(1 << shift, value), "shift": shift}


def digit(period: int, side: int) -> dict[str, object]:
    """A kernel's `Digit`."""
    return {"period": divisor(period), "side": divisor(side)}


def last_corner(side: int, tile: int, contiguous: bool = True) -> int:
    """Where the last tile starts. That is on 16 bytes if any array is contiguous along the side."""
    return max(0, side + (-side % 8 if contiguous else 0) - tile)


def operand_map(x: Buffer, box_rows: int) -> TensorMap:
    """A matrix, or a stack of them, loaded in rows of 128 bytes."""
    box = (1, box_rows, 128 // x.dtype.itemsize)
    return TensorMap(x, box, shape=(1, *x.shape)[-3:], swizzle=128)


def rows_map(x: Buffer, box_rows: int) -> TensorMap:
    """A matrix, or with the shape (M, P, K) a stack of P."""
    rows, parts, columns = x.shape if x.ndim == 3 else (x.shape[0], 1, x.shape[1])
    return TensorMap(
        x,
        (1, box_rows, 128 // x.dtype.itemsize),
        shape=(parts, rows, columns),
        strides=(columns, parts * columns, 1),
        swizzle=128,
    )


def half_maps(packed: Buffer, is_transposed: bool = False) -> list[TensorMap]:
    """The panels of two weights in one array, of shape (..., K, 2, N) or (..., 2, N, K)."""
    groups, outer, inner, columns = (1, *packed.shape)[-4:]
    rows = inner if is_transposed else outer
    return [
        TensorMap(
            packed,
            (1, PANEL, PANEL),
            shape=(groups, rows, columns),
            strides=(rows * 2 * columns, columns if is_transposed else 2 * columns, 1),
            offset=which * columns * (rows if is_transposed else 1),
            swizzle=128,
        )
        for which in (0, 1)
    ]


def result_map(out: Buffer, tile_columns: int = PANEL) -> TensorMap:
    """For the chunks that one warp stores."""
    row_bytes: Any = min(128, tile_columns * out.dtype.itemsize)
    box = (1, WARP_ROWS, row_bytes // out.dtype.itemsize)
    return TensorMap(out, box[-out.ndim :], swizzle=row_bytes)


def matrix(out: Buffer) -> dict[str, object]:
    """A kernel's `Matrix`."""
    return {"data": out, "columns": out.shape[-1]}
