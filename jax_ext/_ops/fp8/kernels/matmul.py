"""Launches ffi/kernels/fp8/matmul.cu, and the main loop that it shares."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jax_ext._base.numerics import DType, ceil_div
from jax_ext._compiler.headers import KERNELS
from jax_ext._gemm import launch as gemm
from jax_ext._gemm.config import Tiling
from jax_ext._gemm.group_table import make_table
from jax_ext._kernel.buffer import Buffer
from jax_ext._kernel.decorator import kernel
from jax_ext._kernel.launch import Launch
from jax_ext._kernel.tensor_map import TensorMap
from jax_ext._ops.fp8.formats import BLOCK, E4M3, Rows, Scaled
from jax_ext._ops.fp8.kernels.arrays import aligned
from jax_ext._ops.fp8.kernels.tiles import DenseTiles, StripTiles, as_problem, dense_tilings


def multiply(
    x: Scaled,
    weights: Sequence[Scaled],
    rows: Rows,
    dtype: DType,
    tiling: Tiling | None = None,
) -> jax.Array:
    (held, columns, _), groups = weights[0].values.shape, rows.groups
    problem = as_problem(len(x.values), columns, x.scales.shape[1])
    tiles: Any = (
        StripTiles.choose(problem, (groups[0].size, held), tiling=tiling)
        if groups
        else DenseTiles.choose(problem, [tiling] if tiling else dense_tilings(problem))
    )
    scales = jnp.concatenate([w.scales for w in weights], -1)
    operands = aligned(x), [aligned(Scaled(w.values, scales)) for w in weights]
    # Nobody reads the row of a choice of no expert.
    clears = rows.choices is None
    tables = [make_table(groups, request=tiles.strips.table(clears=clears))] if groups else []
    return _launch(*operands, tables, dtype=dtype, tiles=tiles)[0][:, :columns]


def launch_rows(
    x: Scaled,
    weights: Sequence[Scaled],
    tiles: DenseTiles | StripTiles,
    args: Sequence[object],
    outputs: object,
    is_paired: bool = False,
    **constants: object,
) -> Launch:
    """The kernel takes a `RowsAndWeights`, and then `args`. Paired weights may be one array."""
    tiling, pair = tiles.tiling, [weights[0], weights[-1]]
    load_x = tiling.loads(tiles.problem)[0]
    held, all_columns, inner = pair[0].values.shape
    is_fused = is_paired and len(weights) == 1
    columns, blocks = all_columns >> is_fused, pair[0].scales.shape[1]
    box = 1, (BLOCK if is_paired else tiling.n) // tiling.cluster_m, BLOCK
    operands = {
        "x": gemm.operand_map(x.values, load_x.box_rows),
        "weights": [
            TensorMap(
                w.values,
                box,
                shape=(held, columns, inner),
                strides=(all_columns * inner, inner, 1),
                offset=at * is_fused * columns * inner,
                swizzle=128,
            )
            for at, w in enumerate(pair)
        ],
        "x_scales": x.scales,
        "weight_scales": [
            w.scales.offset(at * is_fused * w.scales.size // held // 2) for at, w in enumerate(pair)
        ],
        "steps": tiles.problem.steps,
        "steps_of_first": ceil_div(inner, BLOCK),
        "step_bytes": (load_x.rows + tiling.n) * BLOCK,
        "column_blocks": blocks >> is_fused,
        "group_stride": blocks,
    }
    reading = gemm.Reading(E4M3, (True, True), (False, tiles.streams_weights))
    return gemm.launch(tiling, reading, tiles.clusters, [operands, *args], outputs, **constants)


@kernel(KERNELS / "fp8/matmul.cu", name="jax_ext_fp8_matmul")
def _launch(
    x: Scaled, weights: Sequence[Scaled], tables: Sequence[Buffer], *, dtype: DType, tiles: Any
) -> Launch:
    out = Buffer((tiles.problem.m, gemm.aligned(tiles.problem.n, dtype)), dtype)
    fields = {"strips": tiles.fields(tables, out.shape[1])} if tables else tiles.fields()
    args = [fields, gemm.result_map(out, tiles.tiling.n), gemm.matrix(out)]
    return launch_rows(x, weights, tiles, args, (out, tables), OUT=dtype, GROUPED=bool(tables))
