"""Launches ffi/kernels/fp8/gate.cu and gate_gradient.cu."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from jax_ext._base.numerics import ceil_div
from jax_ext._compiler.headers import KERNELS
from jax_ext._gemm.config import Tiling
from jax_ext._gemm.epilogue.function import with_program
from jax_ext._gemm.epilogue.program import Program
from jax_ext._gemm.group_table import make_table
from jax_ext._gemm.launch import padded_to
from jax_ext._kernel.buffer import Buffer
from jax_ext._kernel.launch import Launch
from jax_ext._ops.fp8.formats import BLOCK, Rows, Scaled
from jax_ext._ops.fp8.kernels import arrays
from jax_ext._ops.fp8.kernels.matmul import launch_rows
from jax_ext._ops.fp8.kernels.tiles import StripTiles, as_problem


def _tiles(
    x: Scaled, columns: int, rows: Rows, held: int, tiling: Tiling | None
) -> tuple[StripTiles, list[jax.Array]]:
    """Also any table. Each tile has one block of tokens."""
    problem = as_problem(len(x.values), columns, x.scales.shape[1])
    groups = (rows.groups[0].size, held) if rows.groups else (1, None)
    tiles = StripTiles.choose(problem, groups, [(BLOCK, 2 * BLOCK)], BLOCK, tiling)
    if not rows.groups:
        return tiles, []
    return tiles, [make_table(rows.groups, request=tiles.strips.table(clears=False))]


def gate(
    x: Scaled,
    weights: Sequence[Scaled],
    biases: Sequence[jax.Array],
    rows: Rows,
    program: Program,
    keeps: bool,
    *,
    power_of_two: bool,
    tiling: Tiling | None = None,
) -> list[Scaled]:
    held, columns, _ = weights[0].values.shape
    width = columns * len(weights) // 2
    tiles, tables = _tiles(x, 2 * BLOCK * ceil_div(width, BLOCK), rows, held, tiling)
    run = with_program(program, 2, KERNELS / "fp8/gate.cu", "jax_ext_fp8_gate", _gate)
    found, _ = run(
        (arrays.aligned(x), [*map(arrays.aligned, weights)], tables),
        [padded_to(b.astype(np.float32), BLOCK) for b in biases],
        rows.kept_at if keeps else None,
        tiles=tiles,
        width=width,
        KEEPS=keeps,
        POWER_OF_TWO=power_of_two,
    )
    return [arrays.trimmed(y, width) for y in found]


def _gate(
    operands: Any,
    biases: list[Buffer],
    choices: Buffer | None,
    *,
    tiles: StripTiles,
    width: int,
    **constants: bool,
) -> Launch:
    x, weights, tables = operands
    found = [arrays.new_scaled((tiles.problem.m, width)) for _ in range(1 + 2 * constants["KEEPS"])]
    hidden, *kept = map(arrays.fields, [*found, None, None][:3])
    pair: Any = biases or [None, None]
    fields = {"hidden": hidden, "kept": kept, "choices": choices, "biases": pair}
    return launch_rows(
        x,
        weights,
        tiles,
        [tiles.fields(tables, width), fields],
        (found, tables),
        is_paired=True,
        GROUPED=bool(tables),
        HAS_BIASES=bool(biases),
        **constants,
    )


def gate_gradient(
    dy: Scaled,
    w_down: Scaled,
    kept: Sequence[Scaled],
    weights: jax.Array | None,
    rows: Rows,
    program: Program,
    parts: int,
    *,
    power_of_two: bool,
    tiling: Tiling | None = None,
) -> tuple[Scaled, Any, list[Any]]:
    held, width, _ = w_down.values.shape
    tiles, tables = _tiles(dy, width, rows, held, tiling)
    file = KERNELS / "fp8/gate_gradient.cu"
    run = with_program(program, 3, file, "jax_ext_fp8_gate_gradient", _gate_gradient)
    (d_pair, d_weights, by_tokens), _ = run(
        (arrays.aligned(dy), [arrays.aligned(w_down)], tables),
        [*map(arrays.aligned, kept)],
        rows.kept_at,
        weights,
        tiles=tiles,
        parts=parts,
        POWER_OF_TWO=power_of_two,
    )
    return d_pair, None if weights is None else d_weights.sum(-1), by_tokens


def _gate_gradient(
    operands: Any,
    kept: Sequence[Scaled],
    choices: Buffer | None,
    weights: Buffer | None,
    *,
    tiles: StripTiles,
    parts: int,
    **constants: bool,
) -> Launch:
    dy, w_down, tables = operands
    (rows, width), blocks = tiles.problem[:2], kept[0].scales.shape[1]
    d_pair = arrays.new_scaled((rows, 2 * blocks * BLOCK))
    d_weights = weights and Buffer((rows, blocks), np.float32)
    features = [width, *[2 * width // parts] * parts] if parts else []
    by_tokens = [arrays.new_by_tokens(rows, n, tiles.strips.held or 1) for n in features]
    places = [by_tokens[at] if parts else None for at in (0, 1, -1)]
    fields = {
        "kept": [*map(arrays.fields, kept)],
        "choices": choices,
        "weights": weights,
        "d_weights": d_weights,
        "d_pair": arrays.fields(d_pair),
        **dict(zip(["hidden", "d_gate", "d_up"], map(arrays.fields, places), strict=True)),
        "d_up_column": width * (parts == 1),
    }
    return launch_rows(
        dy,
        w_down,
        tiles,
        [tiles.fields(tables, width), fields],
        ((d_pair, d_weights, by_tokens), tables),
        GROUPED=bool(tables),
        HAS_WEIGHTS=bool(weights),
        BY_TOKENS=bool(parts),
        **constants,
    )
