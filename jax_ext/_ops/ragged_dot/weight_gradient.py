"""Launches ffi/kernels/ragged_dot/weight_gradient.cu."""

from collections.abc import Sequence
from typing import NamedTuple, Self

import jax

from jax_ext._base.devices import free_multiprocessors
from jax_ext._base.numerics import DType, ceil_div
from jax_ext._compiler.headers import KERNELS
from jax_ext._gemm import dense, gathered
from jax_ext._gemm import launch as gemm
from jax_ext._gemm.config import PANEL, Problem, Tiling
from jax_ext._gemm.gathered import Rows
from jax_ext._gemm.group_table import TableRequest, make_table, span_count
from jax_ext._gemm.groups import RowGroups
from jax_ext._gemm.search import choose_tiling, whole_tilings
from jax_ext._kernel.buffer import Buffer
from jax_ext._kernel.decorator import kernel
from jax_ext._kernel.launch import Launch

# A tile that takes more than this share of the whole product's time starts before the others.
_LONG_SHARE = 1 / 64
# Gathered rows cannot be shared, and the transposing store takes whole panels of two warpgroups.
GATHERING_TILES = [(2 * PANEL, n) for n in (256, 192, 128, 64)], [(1, 1), (2, 1)]


class Outer(NamedTuple):
    """For each group, `a[its rows].T @ b[its rows]`, or the transpose of that.

    With two `parts`, b has the shape (rows, 2, N), and there is a result for each.
    """

    rows: int
    problem: Problem  # With a batch for each part of each group.
    tiling: Tiling
    dtype: DType
    parts: int
    transposes: bool

    @classmethod
    def of(
        cls,
        sides: Sequence[int],
        listed: int,
        held: int,
        dtype: DType,
        *,
        gathers: bool = False,
        parts: int = 1,
        transposes: bool = False,
        tiling: Tiling | None = None,
        likely: int = 0,
    ) -> Self:
        """`sides` are the rows, and the columns of a and of b. `likely` rows have a group."""
        rows, m, n = sides
        problem = Problem(m, n, ceil_div(likely or rows, listed), held * parts, transpose_a=True)
        among = whole_tilings(problem, *GATHERING_TILES * gathers)
        tiling = tiling or choose_tiling(problem, free_multiprocessors(), among)
        return cls(rows, problem, tiling, dtype, parts, transposes)

    @property
    def held(self) -> int:
        return self.problem.batches // self.parts

    @property
    def table(self) -> TableRequest:
        waves = self.tiling.waves(self.problem, free_multiprocessors())
        long_rows = min(self.rows, int(_LONG_SHARE * waves * self.problem.k))
        tiles_across = self.tiling.tile_count(self.problem) // self.held
        return TableRequest(self.rows, self.held, tiles_across, long_rows=long_rows)

    def run(
        self, a: jax.Array | Rows[jax.Array], b: jax.Array, table: jax.Array
    ) -> list[jax.Array]:
        """The operands' rows start on 16 bytes."""
        padded, _ = _launch(a, b, table, how=self)
        m, n = self.problem[:2]
        return [
            x.reshape(self.held, n, -1)[..., :m] if self.transposes else x[..., :n] for x in padded
        ]


def contract_rows(
    a: jax.Array,
    b: jax.Array,
    groups: RowGroups,
    held: int,
    tiling: Tiling | None = None,
    dtype: DType | None = None,
) -> jax.Array:
    """For each of the `held` groups, `a[its rows].T @ b[its rows]`, by default in their dtype."""
    dtype = a.dtype if dtype is None else dtype
    how = Outer.of((*a.shape, b.shape[1]), groups[0].size, held, dtype, tiling=tiling)
    table = make_table(groups, request=how.table)
    return how.run(gemm.with_aligned_rows(a), gemm.with_aligned_rows(b), table)[0]


@kernel(KERNELS / "ragged_dot/weight_gradient.cu", name="jax_ext_ragged_outer")
def _launch(a: Buffer | Rows[Buffer], b: Buffer, table: Buffer, *, how: Outer) -> Launch:
    problem, tiling, dtype = how.problem, how.tiling, how.dtype
    shape: Sequence[int] = (how.held, problem.m, gemm.aligned(problem.n, dtype))
    if how.transposes:
        shape = (how.held * problem.n, gemm.aligned(problem.m, dtype))
    outs = [Buffer(shape, dtype) for _ in range(how.parts)]
    load_a, load_b = tiling.loads(problem)
    raster_rows = tiling.raster_rows(problem, free_multiprocessors())
    product = {
        "a": gathered.fields(a) if isinstance(a, Rows) else gemm.rows_map(a, load_a.box_rows),
        "b": gemm.rows_map(b, load_b.box_rows),
        "table": table,
        "tiles": dense.tiles(problem, tiling, raster_rows),
        "spans": span_count(table),
    }
    results = {
        "maps": [*map(gemm.result_map, outs)],
        "matrices": [*map(gemm.matrix, outs)],
        "rows": problem.n,
    }
    return gemm.launch(
        tiling,
        dense.reading(b.dtype, problem)._replace(gathers=isinstance(a, Rows)),
        min(tiling.tile_count(problem), tiling.resident_clusters(free_multiprocessors())),
        [product, results],
        (outs, table),
        OUT=dtype,
        PARTS=how.parts,
        TRANSPOSES=how.transposes,
    )
