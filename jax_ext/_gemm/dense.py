"""The host's side of <jax_ext/gemm/dense.cuh>."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple, Self

import numpy as np

from jax_ext._base.numerics import DType, ceil_div
from jax_ext._gemm import launch as gemm
from jax_ext._gemm.config import PANEL, Problem, Tiling
from jax_ext._gemm.layout import Layout, outer
from jax_ext._gemm.search import choose_tiling
from jax_ext._kernel.buffer import Buffer
from jax_ext._kernel.launch import Builtin
from jax_ext._kernel.tensor_map import TensorMap


class Dense(NamedTuple):
    """A launch of the dense main loop, with any epilogue."""

    layout: Layout
    tiling: Tiling
    multiprocessors: int

    @classmethod
    def choose(cls, layout: Layout, multiprocessors: int) -> Self:
        return cls(layout, choose_tiling(layout.problem, multiprocessors), multiprocessors)

    @property
    def partials(self) -> int:
        """The number of values that `Piece::partial` takes in each row."""
        tiles = self.tiling.cluster_tiles(self.layout.problem)[1] * self.tiling.cluster_n
        return tiles * ceil_div(self.tiling.n, PANEL)

    def launch(
        self, a: Buffer, b: Buffer, args: Sequence[object], outputs: object, **constants: object
    ) -> Builtin:
        """The kernel takes a `Dense`, and then `args`."""
        layout, tiling, problem = self.layout, self.tiling, self.layout.problem
        load_a, load_b = tiling.loads(problem)
        product = {
            "a": self._map(a, layout.a, "mk", load_a.box_rows, load_a.row_bytes),
            "b": self._map(b, layout.b, "nk", load_b.box_rows, load_b.row_bytes),
            "tiles": tiles(problem, tiling, tiling.raster_rows(problem, self.multiprocessors)),
            "stack_of_a": self._stack(layout.a, layout.kept + layout.summed),
            "stack_of_b": self._stack(layout.b, layout.kept + layout.summed),
            "summed": problem.summed_batches,
            "steps_a_product": gemm.divisor(ceil_div(problem.k, PANEL)),
            "step_bytes": step_bytes(problem, tiling),
            "shared": shared_tiles(problem, tiling, self.multiprocessors),
        }
        rows, columns = tiling.cluster_tiles(problem)
        read_once = (
            columns == 1 and a.size >= b.size and set(layout.kept) <= set(layout.a),
            rows == 1 and b.size >= a.size and set(layout.kept) <= set(layout.b),
        )
        how = reading(a.dtype, problem)._replace(
            read_once=read_once, outer_rank=layout.outer_rank, is_plain_stack=layout.is_plain_stack
        )
        clusters = tiling.clusters(problem, self.multiprocessors)
        return gemm.launch(tiling, how, clusters, [product, *args], outputs, **constants)

    def result(self, out: Buffer) -> dict[str, object]:
        """A kernel's `Result`."""
        row_bytes = min(128, self.tiling.n * out.dtype.itemsize)
        return {
            "map": self._map(out, self.layout.result, "mn", gemm.WARP_ROWS, row_bytes),
            "stack": self._stack(self.layout.result, self.layout.kept),
        }

    def _map(
        self, x: Buffer, letters: str, matrix: str, box_rows: int, row_bytes: Any
    ) -> TensorMap:
        order = outer(letters) + matrix.replace(letters[-1], "") + letters[-1]
        dims = [letters.index(letter) for letter in order]
        spare = self.layout.outer_rank + 2 - x.ndim
        return TensorMap(
            x,
            (*[1] * self.layout.outer_rank, box_rows, row_bytes // x.dtype.itemsize),
            shape=[1] * spare + [x.shape[dim] for dim in dims],
            strides=[x.size] * spare + [math.prod(x.shape[dim + 1 :]) for dim in dims],
            swizzle=row_bytes,
        )

    def _stack(self, letters: str, whole: str) -> dict[str, object]:
        """A kernel's `Stack`, for an index that runs over the letters of `whole`."""
        size = self.layout.size
        digits = [(size(whole.partition(x)[2]), size(x)) for x in outer(letters)]
        spare = [(1, 1)] * (self.layout.outer_rank - len(digits))
        return {"digits": [gemm.digit(*x) for x in spare + digits]}


def shared_tiles(problem: Problem, tiling: Tiling, multiprocessors: int) -> dict[str, object]:
    """A kernel's `SharedTiles`."""
    if not tiling.stream_k:
        return {"schedule": [gemm.divisor(1)] * 3, "first_tile": 0, "sums": None, "arrivals": None}
    count, blocks = tiling.last_tiles(problem, multiprocessors), tiling.cluster_size
    steps = problem.steps
    schedule = {"steps": steps, "all_steps": count * steps, "clusters": tiling.stream_k}
    return {
        "schedule": {name: gemm.divisor(x) for name, x in schedule.items()},
        "first_tile": tiling.tile_count(problem) - count,
        "sums": Buffer((tiling.stream_k + count, blocks, tiling.m, tiling.n), np.float32),
        "arrivals": Buffer((count, blocks, tiling.m // gemm.WARP_ROWS, 2), np.uint32),
    }


def plain_result(out: Buffer) -> dict[str, object]:
    """A kernel's `Result`, of shape (batches, M, N)."""
    return {"map": gemm.result_map(out), "stack": {"digits": [gemm.digit(1, out.shape[0])]}}


def reading(dtype: DType, problem: Problem) -> gemm.Reading:
    return gemm.Reading(dtype, (not problem.transpose_a, problem.transpose_b))


def step_bytes(problem: Problem, tiling: Tiling) -> int:
    return sum(load.rows * load.row_bytes for load in tiling.loads(problem))


def tiles(
    problem: Problem, tiling: Tiling, raster_rows: int, stacked: int = 1
) -> dict[str, object]:
    """A kernel's `DenseTiles`. Its schedule takes `stacked` matrices as one."""
    rows, columns = tiling.cluster_tiles(problem)
    rows *= stacked
    divisors = {
        "of_batch": rows * columns,
        "of_group": raster_rows * columns,
        "raster_rows": raster_rows,
        "last_rows": (rows - 1) % raster_rows + 1,
    }
    sides = {"count": tiling.tile_count(problem), "rows": rows, "columns": columns}
    return {
        "schedule": sides | {name: gemm.divisor(x) for name, x in divisors.items()},
        "rows": problem.m,
        "columns": problem.n,
        "last_row": gemm.last_corner(problem.m, tiling.m, problem.transpose_a),
        "last_column": gemm.last_corner(problem.n, tiling.n),
        "steps": problem.steps,
    }
