"""A chunk's steps with the kernels of ffi/kernels/linear_cross_entropy, and the GEMM's."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_ext._base.devices import free_multiprocessors
from jax_ext._base.numerics import DType, ceil_div
from jax_ext._compiler.headers import KERNELS
from jax_ext._dispatch.primitives import Results
from jax_ext._gemm import launch as gemm
from jax_ext._gemm.config import PANEL
from jax_ext._gemm.dense import Dense
from jax_ext._gemm.epilogue.function import PIECE_COLUMNS, Access, Function
from jax_ext._gemm.epilogue.tracing import to_program
from jax_ext._gemm.layout import Layout
from jax_ext._kernel.buffer import Buffer
from jax_ext._kernel.decorator import kernel
from jax_ext._kernel.launch import Builtin, Launch
from jax_ext._ops.gemm.launch import dense_kernel
from jax_ext._ops.linear_cross_entropy.loss import LossParams, Slopes, Statistics

_FOLDER = KERNELS / "linear_cross_entropy"
_THREADS, _PIECES = 256, 4  # Of a block of the gradient's kernel, and of each of its threads.
_MODERATE = 40.0  # Logits up to this size leave their exponentials room in bfloat16.
_SAFE_FACTOR, _SAFE_SCALE = 2.0**90, 2.0**120  # Within these and their inverses, nothing is lost.


class Logits(NamedTuple):
    """As ffi/kernels/linear_cross_entropy/stored.cuh describes."""

    values: jax.Array
    largest: jax.Array  # Of each partial.
    is_moderate: jax.Array  # For each row, whether all its exponentials are those of the logits.
    dense: Dense


class Gradient(NamedTuple):
    """That of the logits, once each row is multiplied by its factor."""

    values: jax.Array
    factors: jax.Array | None = None


def bytes_a_token(words: int, has_gradients: bool) -> int:
    return 2 * words * has_gradients + 12 * ceil_div(words, PANEL)


def _storage(dtype: DType, params: LossParams) -> dict[str, Any]:
    """Without smoothing or a cap, a row's gradient is a multiple of its exponentials."""
    is_multiple = dtype == jnp.bfloat16 and not (params.smoothing or params.cap)
    return {
        "CAP": np.float32(params.cap),
        "EXPONENTIALS": bool(is_multiple and params.has_gradients),
        "MODERATE": np.float32(_MODERATE),
    }


def _dense(letters: str, mnk: str, **sides: int) -> Dense:
    """`mnk` names the dimensions that play those parts in the two operands' `letters`."""
    a, b = letters.translate(str.maketrans(mnk, "mnk")).split(",")
    layout = Layout(a, b, "mn", tuple(zip("mnk", map(sides.__getitem__, mnk), strict=True)))
    return Dense.choose(layout, free_multiprocessors())


def _sides(tokens: jax.Array, w: jax.Array, params: LossParams) -> dict[str, int]:
    return {"t": len(tokens), **dict(zip(params.w, w.shape, strict=True))}


def logits(
    x: jax.Array, w: jax.Array, columns: jax.Array, params: LossParams
) -> tuple[Logits, Statistics]:
    dense = _dense(f"th,{params.w}", "tvh", **_sides(x, w, params))
    operands = map(gemm.with_aligned_rows, (x, w))
    found = _logits(*operands, columns, dense=dense, params=params._replace(vocabulary=None))
    values, largest, sums, at_label, totals = found
    at_label = jnp.where(columns < 0, 0, at_label)[None]
    parts = Statistics(largest, sums, at_label, 0 * at_label if totals is None else totals)
    is_moderate = ((abs(largest) <= _MODERATE) | (sums == 0)).all(0)
    return Logits(values, largest, is_moderate, dense), parts.joined()


@kernel(_FOLDER / "logits.cu", name="jax_ext_logits")
def _logits(x: Buffer, w: Buffer, columns: Buffer, *, dense: Dense, params: LossParams) -> Launch:
    keeps, smooths = params.has_gradients, bool(params.smoothing)
    tokens, words = dense.layout.shape("mn")
    padded, partials = gemm.aligned(words, x.dtype), (dense.partials, tokens)
    results = (
        Buffer((tokens, padded), x.dtype) if keeps else None,
        Buffer(partials, np.float32),
        Buffer(partials, np.float32),
        Buffer(tokens, np.float32),
        Buffer(partials, np.float32) if smooths else None,
    )
    options = _storage(x.dtype, params) | {"IS_PADDED": padded > words}
    args = [(columns, *results, tokens, words)]
    return dense.launch(x, w, args, results, KEEPS=keeps, SMOOTHS=smooths, **options)


def gradient(
    stored: Logits,
    columns: jax.Array,
    slopes: Slopes,
    unit: jax.Array,
    dtype: DType,
    params: LossParams,
) -> Gradient:
    factors = is_left = None
    if _storage(dtype, params)["EXPONENTIALS"]:
        # Each fusion might round a factor that cancels in its own way.
        slopes = lax.optimization_barrier(slopes)
        factors = slopes.factor * jnp.exp(-slopes.largest)
        is_masked = (slopes.factor == 0) & (slopes.at_label == 0)
        at_label = jnp.where(is_masked, 0, slopes.at_label / factors)
        is_safe = _is_within(factors, _SAFE_FACTOR) & _is_within(factors * unit, _SAFE_SCALE)
        is_safe &= abs(at_label) < _SAFE_FACTOR
        is_left = stored.is_moderate & (abs(slopes.largest) <= _MODERATE) & (is_masked | is_safe)
        slopes = slopes._replace(at_label=jnp.where(is_left, at_label, slopes.at_label))
        factors = jnp.where(is_left, factors, 1)
    operands = *stored[:2], columns, jnp.stack(slopes, 1), is_left
    values = _gradient(*operands, dense=stored.dense, params=params._replace(vocabulary=None))
    return Gradient(values, factors)


def _is_within(x: jax.Array, most: float) -> jax.Array:
    return (1 / most < abs(x)) & (abs(x) < most)


@kernel(_FOLDER / "gradient.cu", name="jax_ext_logits_gradient")
def _gradient(
    values: Buffer,
    largest: Buffer,
    columns: Buffer,
    slopes: Buffer,
    is_left: Buffer | None,
    *,
    dense: Dense,
    params: LossParams,
) -> Launch:
    (tokens, words), tile = dense.layout.shape("mn"), dense.tiling.n
    # Where most rows are left as they are, starting more blocks would be most of the work.
    blocks = ceil_div(words, _THREADS * _PIECES * PIECE_COLUMNS) if is_left is None else 1
    sides = tokens, words, gemm.last_corner(words, tile), gemm.divisor(blocks)
    return Builtin(
        method="in place",
        args=[values, largest, columns, slopes, is_left, *sides],
        outputs=values,
        grid=tokens * blocks,
        block=_THREADS,
        constants=_storage(values.dtype, params)
        | {"T": values.dtype, "TILE": tile, "THREADS": _THREADS, "PIECES": _PIECES},
    )


def of_tokens(of_logits: Gradient, w: jax.Array, unit: jax.Array, params: LossParams) -> jax.Array:
    values, factors = of_logits
    sides, scales = _sides(values, w, params), unit if factors is None else unit * factors
    (padded,) = _add(_dense(f"tv,{params.w}", "thv", **sides), values, w, scales, [], False)
    return padded[:, : sides["h"]]


def add_to_weights(
    of_logits: Gradient,
    x: jax.Array,
    w: jax.Array,
    unit: jax.Array,
    sums: Results,
    is_long: bool,
    params: LossParams,
) -> Results:
    values, factors = of_logits
    x = x if factors is None else (x.astype(np.float32) * factors[:, None]).astype(x.dtype)
    a, b = (values, x) if params.transposed else (x, values)
    dense = _dense("t{},t{}".format(*params.w), f"{params.w}t", **_sides(x, w, params))
    return _add(dense, a, b, unit, sums, is_long)


def added(dtype: DType, is_long: bool, y: jax.Array, scale: jax.Array, *sums: jax.Array) -> Results:
    """A long sum also keeps the next 8 bits, as a signed distance from the rounded value.

    It works on the floats' bits: a division and conversions would outlast the product.
    """
    shift, total = 23 - jnp.finfo(dtype).nmant - 8, y * scale

    def bits(x: jax.Array) -> jax.Array:
        return lax.bitcast_convert_type(x.astype(np.float32), np.int32)

    if sums:
        before = bits(sums[0]) + sum(low.astype(np.int32) << shift for low in sums[1:])
        total += lax.bitcast_convert_type(before, np.float32)
    rounded = total.astype(dtype)
    lost = (bits(total) - bits(rounded) + (1 << shift - 1) >> shift).clip(-128, 127)
    return [rounded, jnp.where(jnp.isnan(total), 0, lost).astype(np.int8)][: 1 + is_long]


def _add(dense: Dense, a: Any, b: Any, scale: Any, sums: Sequence[Any], is_long: bool) -> Results:
    """`scale` is one number, or one for each row. `sums` are updated in place."""
    function = _adder(a.dtype, is_long, bool(scale.ndim), tuple(x.dtype for x in sums))
    operands = *map(gemm.with_aligned_rows, (a, b)), [scale.ravel(), *sums]
    return dense_kernel(function)(*operands, function=function, how=dense)


@functools.cache
def _adder(dtype: DType, is_long: bool, by_row: bool, sums: tuple[DType, ...]) -> Function:
    shape, wide = (2, 2), np.dtype(np.float32)
    types = [
        jax.ShapeDtypeStruct(*x) for x in [(shape, wide), ((), wide), *((shape, y) for y in sums)]
    ]
    program, _ = to_program(jax.make_jaxpr(functools.partial(added, dtype, is_long))(*types), shape)
    scale = Access(wide, "Same" if by_row else "First", False)
    return Function(program, (scale, *(Access(x, "Same", True) for x in sums)), in_place=len(sums))
