"""A chunk's steps with the kernels of ffi/kernels/linear_cross_entropy, and the GEMM's."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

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


class Logits(NamedTuple):
    """In fp16, as distances below the largest of a partial. So those that count lose few bits."""

    distances: jax.Array
    largest: jax.Array
    dense: Dense


def bytes_a_token(words: int, has_gradients: bool) -> int:
    return 2 * words * has_gradients + 12 * ceil_div(words, PANEL)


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
    distances, largest, sums, at_label, totals = found
    at_label = jnp.where(columns < 0, 0, at_label)[None]
    parts = Statistics(largest, sums, at_label, 0 * at_label if totals is None else totals)
    return Logits(distances, largest, dense), parts.joined()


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
    options = {"CAP": np.float32(params.cap), "IS_PADDED": padded > words}
    args = [(columns, *results, tokens, words)]
    return dense.launch(x, w, args, results, KEEPS=keeps, SMOOTHS=smooths, **options)


def gradient(
    values: Logits, columns: jax.Array, slopes: Slopes, _: DType, params: LossParams
) -> jax.Array:
    return _gradient(*values[:2], columns, jnp.stack(slopes, 1), dense=values.dense, cap=params.cap)


@kernel(_FOLDER / "gradient.cu", name="jax_ext_logits_gradient")
def _gradient(
    values: Buffer, largest: Buffer, columns: Buffer, slopes: Buffer, *, dense: Dense, cap: float
) -> Launch:
    (tokens, words), tile = dense.layout.shape("mn"), dense.tiling.n
    blocks = ceil_div(words, _THREADS * _PIECES * PIECE_COLUMNS)
    sides = tokens, words, gemm.last_corner(words, tile), gemm.divisor(blocks)
    return Builtin(
        method="in place",
        args=[values, largest, columns, slopes, *sides],
        outputs=values,
        grid=tokens * blocks,
        block=_THREADS,
        constants={"T": values.dtype, "CAP": np.float32(cap), "TILE": tile}
        | {"THREADS": _THREADS, "PIECES": _PIECES},
    )


def of_tokens(of_logits: jax.Array, w: jax.Array, unit: jax.Array, params: LossParams) -> jax.Array:
    sides = _sides(of_logits, w, params)
    (padded,) = _add(_dense(f"tv,{params.w}", "thv", **sides), of_logits, w, unit, [], False)
    return padded[:, : sides["h"]]


def add_to_weights(
    of_logits: jax.Array,
    x: jax.Array,
    w: jax.Array,
    unit: jax.Array,
    sums: Results,
    is_long: bool,
    params: LossParams,
) -> Results:
    a, b = (of_logits, x) if params.transposed else (x, of_logits)
    dense = _dense("t{},t{}".format(*params.w), f"{params.w}t", **_sides(x, w, params))
    return _add(dense, a, b, unit, sums, is_long)


def added(dtype: DType, is_long: bool, y: jax.Array, unit: jax.Array, *sums: jax.Array) -> Results:
    """A long sum also keeps what its rounding lost, as a share of the rounded value."""
    steps, total = 2.0 ** (jnp.finfo(dtype).nmant + 8), y * unit
    if sums:
        high, *low = (x.astype(np.float32) for x in sums)
        total += high * (1 + low[0] * (1 / steps)) if low else high
    rounded = total.astype(dtype)
    lost = jnp.round((total / rounded.astype(np.float32) - 1) * steps).clip(-127, 127)
    return [rounded, lost.astype(np.int8)][: 1 + is_long]


def _add(dense: Dense, a: Any, b: Any, unit: Any, sums: Sequence[Any], is_long: bool) -> Results:
    """`sums` are updated in place."""
    function = _adder(a.dtype, is_long, tuple(x.dtype for x in sums))
    operands = *map(gemm.with_aligned_rows, (a, b)), [unit.reshape(1), *sums]
    return dense_kernel(function)(*operands, function=function, how=dense)


@functools.cache
def _adder(dtype: DType, is_long: bool, sums: tuple[DType, ...]) -> Function:
    shape, wide = (2, 2), np.dtype(np.float32)
    types = [
        jax.ShapeDtypeStruct(*x) for x in [(shape, wide), ((), wide), *((shape, y) for y in sums)]
    ]
    program, _ = to_program(jax.make_jaxpr(functools.partial(added, dtype, is_long))(*types), shape)
    accesses = Access(wide, "First", False), *(Access(x, "Same", True) for x in sums)
    return Function(program, accesses, in_place=len(sums))
