"""Launches ffi/kernels/fp8/quantize.cu."""

from typing import Any

import jax

from jax_ext._base.numerics import ceil_div
from jax_ext._compiler.headers import KERNELS
from jax_ext._gemm.epilogue.function import PIECE_COLUMNS
from jax_ext._gemm.group_table import TableRequest, make_table, span_count
from jax_ext._gemm.launch import padded_to
from jax_ext._kernel.buffer import Buffer
from jax_ext._kernel.decorator import kernel
from jax_ext._kernel.launch import Builtin, Launch
from jax_ext._ops.fp8.formats import BLOCK, OF_WEIGHTS, Rows, Scaled
from jax_ext._ops.fp8.kernels import arrays

_FILE = KERNELS / "fp8/quantize.cu"
_BAND = 4  # The tiles of a block that must first look its rows up.


def quantize_weights(w: jax.Array, wanted: tuple[bool, ...], power_of_two: bool) -> Any:
    found = _weights(
        padded_to(w, PIECE_COLUMNS), shape=w.shape, wanted=wanted, power_of_two=power_of_two
    )
    return [*map(arrays.trimmed, found, w.shape[:0:-1])]


def quantize(x: Any, rows: Rows, held: int, wanted: tuple[bool, ...], power_of_two: bool) -> Any:
    values, scales = x if isinstance(x, Scaled) else (x, None)
    count, columns = len(values if rows.choices is None else rows.choices), values.shape[1]
    request = TableRequest(count, held, 1, BLOCK)
    by_rows, by_tokens = _rows(
        (padded_to(values, PIECE_COLUMNS), scales),
        make_table(rows.groups, request=request) if rows.groups else None,
        rows.choices,
        shape=(count, columns, held),
        per_token=rows.per_token or count // len(values),
        wanted=wanted,
        power_of_two=power_of_two,
    )
    return arrays.trimmed(by_rows, columns), by_tokens


def _launch(
    source: Any, args: list[object], outputs: Any, grid: int, power_of_two: bool, **more: object
) -> Launch:
    constants = {
        "T": source[0].dtype,
        "POWER_OF_TWO": power_of_two,
        "STRAIGHT": outputs[0] is not None,
        "TRANSPOSED": outputs[1] is not None,
        "GROUPED": False,
        "GATHERS": False,
        "BAND": 1,
    }
    return Builtin(
        method=f"tiles of {BLOCK}x{BLOCK}",
        args=[(*source, source[0].shape[-1]), *map(arrays.fields, outputs), *args],
        outputs=outputs,
        grid=grid,
        block=256,
        constants=constants | more,
    )


@kernel(_FILE, name="jax_ext_fp8_quantize_weights")
def _weights(w: Buffer, *, shape: Any, wanted: Any, power_of_two: bool) -> Launch:
    count, rows, columns = shape
    outputs = [
        arrays.new_scaled(sides, OF_WEIGHTS) if is_wanted else None
        for sides, is_wanted in zip([shape, (count, columns, rows)], wanted, strict=True)
    ]
    grid = count * ceil_div(rows, BLOCK) * ceil_div(columns, BLOCK)
    return _launch((w, None), [rows, columns], outputs, grid, power_of_two)


@kernel(_FILE, name="jax_ext_fp8_quantize")
def _rows(
    source: Any,
    table: Buffer | None,
    choices: Buffer | None,
    *,
    shape: Any,
    per_token: int,
    wanted: Any,
    power_of_two: bool,
) -> Launch:
    count, columns, held = shape
    outputs = [
        arrays.new_scaled((count, columns)) if wanted[0] else None,
        arrays.new_by_tokens(*shape) if wanted[1] else None,
    ]
    blocks, band = min(ceil_div(count, BLOCK) + held - 1, count), _BAND if table else 1
    rows = {
        "table": table,
        "choices": choices,
        "spans": span_count(table) if table else 0,
        "count": count,
        "per_token": per_token,
        "blocks": blocks,
    }
    grid = blocks * ceil_div(columns, band * BLOCK)
    flags = {"GROUPED": bool(table), "GATHERS": bool(choices), "BAND": band}
    return _launch(source, [rows], outputs, grid, power_of_two, **flags)
