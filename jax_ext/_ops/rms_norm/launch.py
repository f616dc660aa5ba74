"""Launches ffi/kernels/rms_norm."""

from typing import Any

import jax
import numpy as np

from jax_ext._base.devices import free_multiprocessors
from jax_ext._base.numerics import FLOATS, ceil_div
from jax_ext._compiler.headers import KERNELS
from jax_ext._dispatch.primitives import Results
from jax_ext._gemm.epilogue.function import PIECE_COLUMNS
from jax_ext._gemm.launch import padded_to
from jax_ext._kernel.buffer import Buffer
from jax_ext._kernel.decorator import kernel
from jax_ext._kernel.launch import Builtin, Launch
from jax_ext._ops.fp8.kernels.arrays import new_scaled
from jax_ext._ops.rms_norm.reference import NormParams

_MOST_WIDTH, _MOST_LANES = 16384, 512
_RESIDENT_THREADS = 512  # Of the backward pass, on a multiprocessor.


def why_unsupported(*operands: Any, params: NormParams) -> str | None:
    if others := {x.dtype.name for x in operands}.difference(FLOATS):
        return f"the kernel takes bfloat16, float16 and float32, not {min(others)}"
    if (width := operands[1].size) > _MOST_WIDTH:
        return f"the kernel takes rows of up to {_MOST_WIDTH}, not {width}"
    return None


def with_kernel(*operands: jax.Array, params: NormParams) -> Results:
    (x, weight, *_), width = operands, operands[1].size
    arrays = [padded_to(y.reshape(-1, width), PIECE_COLUMNS) for y in operands]
    scalars = 1 / width, params.eps
    if params.is_backward:
        dx, parts = (y[:, :width] for y in _backward(*arrays, scalars=scalars))
        return [dx.reshape(x.shape), parts.sum(0).astype(weight.dtype)]
    found = _forward(*arrays, scalars=scalars, params=params)
    return [y[:, :width].reshape(*x.shape[:-1], -1) for y in found]


def _constants(x: Buffer, weight: Buffer, sums: Buffer, adds: bool) -> dict[str, Any]:
    """Two pieces a thread keep enough loads in flight, and leave it few registers to hold."""
    pieces = weight.size // PIECE_COLUMNS
    # Half a warp can then find the scale of a block, and quantising keeps the order of the sums.
    lanes = min(max(ceil_div(pieces, 2), min(pieces, 16)), _MOST_LANES)
    lanes = 32 * ceil_div(lanes, 32) if lanes > 32 else 1 << (lanes - 1).bit_length()
    sides = {"PIECES": pieces, "LANES": lanes, "THREADS": lanes * max(256 // lanes, 1)}
    return sides | {"T": x.dtype, "Weight": weight.dtype, "Sum": sums.dtype, "ADDS": adds}


@kernel(KERNELS / "rms_norm/forward.cu", name="jax_ext_rms_norm")
def _forward(
    x: Buffer, weight: Buffer, *residual: Buffer, scalars: Any, params: NormParams
) -> Launch:
    normed, *sums = (Buffer(x.shape, y.dtype) for y in (x, *residual))
    pair = new_scaled(x.shape) if params.fp8 else (None, None)
    constants = _constants(x, weight, [*sums, x][0], bool(sums))
    arrays = [*residual, None][0], normed if params.has_floats else None, [*sums, None][0], *pair
    return Builtin(
        method=f"{constants['LANES']} threads a row{', quantising' * bool(params.fp8)}",
        args=[x, weight, *arrays, x.shape[0], *scalars],
        outputs=params.forward_results(normed, sums, pair),
        grid=ceil_div(x.shape[0] * constants["LANES"], constants["THREADS"]),
        block=constants["THREADS"],
        constants=constants
        | {"QUANTIZES": bool(params.fp8), "POWER_OF_TWO": params.fp8 == "power_of_two"},
    )


@kernel(KERNELS / "rms_norm/backward.cu", name="jax_ext_rms_norm_gradient")
def _backward(sums: Buffer, weight: Buffer, *cotangents: Buffer, scalars: Any) -> Launch:
    constants, (rows, width) = (
        _constants(cotangents[0], weight, sums, len(cotangents) > 1),
        sums.shape,
    )
    threads = constants["THREADS"]
    at_a_time, resident = threads // constants["LANES"], _RESIDENT_THREADS // threads
    blocks = min(ceil_div(rows, at_a_time), resident * free_multiprocessors())
    results = Buffer(sums.shape, sums.dtype), Buffer((blocks * at_a_time, width), np.float32)
    return Builtin(
        method=f"{constants['LANES']} threads a row",
        args=[sums, weight, *[*cotangents, None][:2], *results, rows, *scalars],
        outputs=results,
        grid=blocks,
        block=threads,
        constants=constants | {"RESIDENT": resident},
    )
