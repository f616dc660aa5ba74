"""Launches ffi/kernels/gemm."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jax_ext._base.devices import free_multiprocessors
from jax_ext._compiler.headers import KERNELS
from jax_ext._dispatch.primitives import Results
from jax_ext._gemm import launch as gemm
from jax_ext._gemm.dense import Dense
from jax_ext._gemm.epilogue.function import PIECE_COLUMNS, Access, Function
from jax_ext._gemm.layout import matrices
from jax_ext._gemm.transposed import Operands, Transposed
from jax_ext._kernel.buffer import Buffer
from jax_ext._kernel.launch import Launch
from jax_ext._ops.gemm.reference import GemmParams, row_letters

_REGISTERS = 224  # Of a consumer's 232, those that the main loop leaves.


def with_kernel(a: jax.Array, b: jax.Array, *rest: jax.Array, params: GemmParams) -> Results:
    (views, groups), columns = params.split(rest), params.columns(b)
    sides = {x: side for x, side in zip(row_letters(a), a.shape, strict=False) if side > 1}
    read = [_as_read(*pair, sides) for pair in zip(views, params.views, strict=True)]
    function = Function(params.program, tuple(x[1] for x in read), packs=params.packs)
    arrays = [x[0] for x in read]
    rows = a.reshape(-1, a.shape[-1])
    if groups:
        grouped = Transposed.choose(rows, b, groups, params.transpose_b)
        run = function.in_kernel(KERNELS / "gemm/grouped.cu", "jax_ext_grouped_gemm", _grouped)
        padded, _ = run(grouped.operands(a, [b], groups), arrays, function=function, how=grouped)
    else:
        layout = matrices(len(rows), columns, a.shape[-1], params.transpose_b)
        run, dense = dense_kernel(function), Dense.choose(layout, free_multiprocessors())
        padded = run(*map(gemm.with_aligned_rows, (rows, b)), arrays, function=function, how=dense)
    return [x[..., :columns].reshape(*a.shape[:-1], *x.shape[1:-1], columns) for x in padded]


def dense_kernel(function: Function) -> Any:
    return function.in_kernel(KERNELS / "gemm/dense.cu", "jax_ext_gemm", _dense)


def _as_read(view: jax.Array, letters: str, sides: Mapping[str, int]) -> tuple[jax.Array, Access]:
    """`sides` are those of a's leading dimensions, without the 1s."""
    has_columns, whole = "n" in letters, "".join(sides)
    own, columns = "".join(x for x in letters if x in sides), view.shape[-1:] * ("n" in letters)
    if own not in whole:
        spread = view.reshape(*(sides[x] if x in own else 1 for x in whole), *columns)
        view, own = jnp.broadcast_to(spread, (*sides.values(), *columns)), whole
    view = view.reshape(-1, *columns)
    if has_columns and (extra := -columns[0] % PIECE_COLUMNS):
        view = jnp.pad(view, [(0, 0), (0, extra)])
    if "g" in letters:
        return view, Access(view.dtype, "Group", has_columns)
    if own in ("", whole):
        return view, Access(view.dtype, "Same" if own else "First", has_columns)
    period = math.prod(sides[x] for x in whole.partition(own)[2])
    return view, Access(view.dtype, "Digit", has_columns, (period, len(view)))


def _held_slots(function: Function, tile: int) -> int:
    """The slots of 32 registers that fit beside the accumulator and the function's own values."""
    loaded = sum(2 * x.dtype.itemsize if x.has_columns else 1 for x in function.accesses)
    spare = _REGISTERS - tile // 2 - loaded - PIECE_COLUMNS * len(function.program.results)
    return max(0, min(2, spare // 32))


def _dense(
    a: Buffer, b: Buffer, arrays: Sequence[Buffer], *, function: Function, how: Dense
) -> Launch:
    fields, results = function.fields(arrays, *how.layout.shape("mn"))
    return how.launch(a, b, [fields], results, HELD_SLOTS=_held_slots(function, how.tiling.n))


def _grouped(
    operands: Operands[Buffer], arrays: Sequence[Buffer], *, function: Function, how: Transposed
) -> Launch:
    fields, results = function.fields(arrays, how.strips.rows, how.columns)
    return how.launch(
        operands, [fields], results, HELD_SLOTS=_held_slots(function, how.tiling.rows)
    )
