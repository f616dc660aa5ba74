"""Launches ffi/kernels/rotary_qkv."""

from typing import Any

import jax
import numpy as np

from jax_ext._base.devices import free_multiprocessors
from jax_ext._base.numerics import FLOATS, ceil_div
from jax_ext._compiler.headers import KERNELS
from jax_ext._dispatch.primitives import Results
from jax_ext._gemm.epilogue.function import PIECE_COLUMNS
from jax_ext._kernel.buffer import Buffer
from jax_ext._kernel.decorator import kernel
from jax_ext._kernel.launch import Builtin, Launch
from jax_ext._ops.rotary_qkv.reference import RotaryParams

_WARP, _THREADS, _RESIDENT = 32, 256, 2  # The last counts the blocks of a pass that sums.
_STEP = 2 * PIECE_COLUMNS  # The features that a lane holds.


def why_unsupported(*operands: Any, params: RotaryParams) -> str | None:
    heads, _, _, weights = params.apart(operands)
    if others := {x.dtype.name for x in (*heads, *weights)}.difference(FLOATS):
        return f"the kernel takes bfloat16, float16 and float32, not {min(others)}"
    if (size := heads[0].shape[-1]) % _STEP or size > _WARP * _STEP:
        return f"the kernel takes heads of a multiple of {_STEP}, up to {_WARP * _STEP}, not {size}"
    return None


def with_kernel(*operands: jax.Array, params: RotaryParams) -> Results:
    if not params.is_backward:
        return _forward(*operands, params=params)
    of_qkv, *parts = _backward(*operands, params=params._replace(specs=()))
    return [of_qkv, *(x.sum(0) for x in parts)]


def _sides(x: Buffer, heads: int, positions: Buffer, params: RotaryParams) -> tuple[Any, int]:
    """The constants, and the blocks that would take all heads at once."""
    pieces = x.shape[-1] // _STEP
    lanes = 1 << (pieces - 1).bit_length()
    sides = {"HEADS": heads, "KV_HEADS": params.kv_heads, "PIECES": pieces, "LANES": lanes}
    constants = sides | {"T": x.dtype, "NORMS": params.has_norms, "THREADS": _THREADS}
    return constants, ceil_div(positions.size * heads * lanes, _THREADS)


@kernel(KERNELS / "rotary_qkv/forward.cu", name="jax_ext_rotary_qkv")
def _forward(*operands: Buffer, params: RotaryParams) -> Launch:
    (qkv,), positions, frequencies, weights = params.apart(operands)
    *leading, heads, size = qkv.shape
    results = [Buffer((*leading, count, size), qkv.dtype) for count in params.counts(heads)]
    constants, blocks = _sides(qkv, heads, positions, params)
    given = positions, frequencies, [*weights, None][0], np.int64(positions.size), params.eps
    return Builtin(
        method=f"{constants['LANES']} threads a head",
        args=[qkv, *results, *given],
        outputs=results,
        grid=blocks,
        block=_THREADS,
        constants=constants,
    )


@kernel(KERNELS / "rotary_qkv/backward.cu", name="jax_ext_rotary_qkv_gradient")
def _backward(*operands: Buffer, params: RotaryParams) -> Launch:
    arrays, positions, frequencies, weights = params.apart(operands)
    heads, size = sum(x.shape[-2] for x in arrays[:3]), arrays[0].shape[-1]
    constants, blocks = _sides(arrays[0], heads, positions, params)
    results = [Buffer((*positions.shape, heads, size), arrays[0].dtype)]
    if weights:
        blocks = min(blocks, _RESIDENT * free_multiprocessors())
        results.append(Buffer((blocks * _THREADS // _WARP, 2, size), np.float32))
    given = positions, frequencies, [*weights, None][0], np.int64(positions.size), params.eps
    return Builtin(
        method=f"{constants['LANES']} threads a head",
        args=[*[*arrays, None][:4], *[*results, None][:2], *given],
        outputs=results,
        grid=blocks,
        block=_THREADS,
        constants=constants | {"RESIDENT": _RESIDENT},
    )
