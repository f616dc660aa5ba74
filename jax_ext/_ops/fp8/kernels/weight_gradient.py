"""Launches ffi/kernels/fp8/weight_gradient.cu."""

import dataclasses

import jax

from jax_ext._base.devices import free_multiprocessors
from jax_ext._base.numerics import DType, ceil_div
from jax_ext._compiler.headers import KERNELS
from jax_ext._gemm import dense
from jax_ext._gemm import launch as gemm
from jax_ext._gemm.config import Tiling
from jax_ext._gemm.group_table import make_table, span_count
from jax_ext._gemm.groups import RowGroups
from jax_ext._gemm.search import whole_tilings
from jax_ext._kernel.buffer import Buffer
from jax_ext._kernel.decorator import kernel
from jax_ext._kernel.launch import Launch
from jax_ext._kernel.tensor_map import TensorMap
from jax_ext._ops.fp8.formats import E4M3
from jax_ext._ops.fp8.kernels.arrays import ByTokens
from jax_ext._ops.fp8.kernels.tiles import (
    CLUSTERS,
    GRADIENT_TILES,
    DenseTiles,
    as_problem,
    dense_tiles,
    dense_tilings,
)
from jax_ext._ops.ragged_dot.weight_gradient import Outer


def outer(
    a: ByTokens,
    b: ByTokens,
    groups: RowGroups,
    held: int,
    dtype: DType,
    tiling: Tiling | None = None,
) -> jax.Array:
    (blocks, m, _), n = a.values.shape, b.values.shape[1]
    problem = as_problem(m, n, ceil_div(blocks, groups[0].size if groups else 1), held)
    among = (
        whole_tilings(problem, GRADIENT_TILES, CLUSTERS)
        if groups
        else dense_tilings(problem, GRADIENT_TILES)
    )
    tiles, tables = DenseTiles.choose(problem, [tiling] if tiling else among), []
    if groups:
        in_rows = problem._replace(k=ceil_div(a.rows, groups[0].size))
        request = Outer(a.rows, in_rows, tiles.tiling, dtype, 1, False).table
        tables = [make_table(groups, request=request)]
    padded, _ = _launch(a, b, tables, dtype=dtype, tiles=tiles)
    return padded.reshape(held, m, -1)[..., :n]


@kernel(KERNELS / "fp8/weight_gradient.cu", name="jax_ext_fp8_outer")
def _launch(
    a: ByTokens, b: ByTokens, tables: list[Buffer], *, dtype: DType, tiles: DenseTiles
) -> Launch:
    problem, tiling = tiles
    out = Buffer((problem.batches * problem.m, gemm.aligned(problem.n, dtype)), dtype)
    load_a, load_b = tiling.loads(problem)
    operands = {
        "a": gemm.operand_map(a.values, load_a.box_rows),
        "b": gemm.operand_map(b.values, load_b.box_rows),
        "b_scales": TensorMap(b.scales, (1, tiling.n)),
        "a_scales": a.scales,
        "a_scales_stride": a.scales.shape[1],
        "step_bytes": dense.step_bytes(problem, tiling),
    }
    fields = tiles.fields()
    if tables:
        fields = {"all": dense_tiles(*tiles), "table": tables[0], "spans": span_count(tables[0])}
    resident = tiling.resident_clusters(free_multiprocessors())
    launch = gemm.launch(
        tiling,
        gemm.Reading(E4M3, (True, True)),
        min(tiling.tile_count(problem), resident) if tables else tiles.clusters,
        [operands, fields, gemm.result_map(out), gemm.matrix(out)],
        (out, tables),
        OUT=dtype,
        GROUPED=bool(tables),
    )
    scales = tiling.stages * tiling.n * b.scales.dtype.itemsize
    return dataclasses.replace(launch, shared_memory=tiling.shared_bytes + scales)
