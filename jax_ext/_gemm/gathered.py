"""The host's side of <jax_ext/gemm/gathered.cuh>."""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple, Self

import jax

from jax_ext._base.devices import free_multiprocessors
from jax_ext._base.numerics import ceil_div
from jax_ext._gemm import launch as gemm
from jax_ext._gemm.config import PANEL, Tiling
from jax_ext._gemm.strips import Strips
from jax_ext._kernel.buffer import Buffer
from jax_ext._kernel.launch import Builtin


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Rows[T]:
    """An operand whose row i is row `indices[i] // k` of `data`."""

    data: T
    indices: T
    k: int = dataclasses.field(default=0, metadata={"static": True})  # If not the indices of a row.


# The rows, the weights and the table. A pair of products has two arrays of weights; or one whose
# N is (2, N); or one whose 2 * N columns take turns.
type Operands[T] = tuple[Rows[T], Sequence[T], T]

TILE_ROWS = 2 * PANEL
# About the time of a step of each width, by the bytes that pass through shared memory.
_STEP_CYCLES = {256: 1270, 128: 880}
_MOST_STREAMING_ROWS = 16


def choose_gathered_tiling(rows: int, groups: int, columns: int) -> Tiling:
    """`columns` are those of all products."""
    strips = min(rows, rows // TILE_ROWS + groups)

    def cycles(width: int) -> float:
        return max(strips * ceil_div(columns, width), free_multiprocessors()) * _STEP_CYCLES[width]

    if rows <= _MOST_STREAMING_ROWS * groups:  # Memory sets the pace, and small tiles end together.
        return Tiling(TILE_ROWS, 128)
    cluster = 2 if rows > TILE_ROWS * groups else 1
    return Tiling(TILE_ROWS, min(_STEP_CYCLES, key=cycles), cluster)


class Gathered(NamedTuple):
    """A launch of the gathering main loop, with any epilogue."""

    columns: int  # Of one product.
    products: int
    transpose_weights: bool
    strips: Strips
    tiling: Tiling

    @classmethod
    def choose(
        cls,
        rows: int,
        groups: int,
        columns: int,
        transpose_weights: bool,
        products: int = 1,
        likely: int = 0,
    ) -> Self:
        """`likely` is how many of the rows have a group, if not all."""
        tiling = choose_gathered_tiling(likely or rows, groups, products * columns)
        strips = Strips(
            rows,
            groups,
            groups,
            tiling.m * tiling.cluster_m,
            PANEL * tiling.cluster_m,
            tiles_across=ceil_div(products * columns, tiling.n),
            resident_clusters=tiling.resident_clusters(free_multiprocessors()),
        )
        return cls(columns, products, transpose_weights, strips, tiling)

    @property
    def partials(self) -> int:
        """Of a row, as a kernel's `Piece` counts them."""
        return self.strips.tiles_across * self.tiling.n // self.products // PANEL

    def launch(
        self,
        operands: Operands[Buffer],
        args: Sequence[object],
        outputs: object,
        **constants: object,
    ) -> Builtin:
        """The kernel takes a `Gathered`, and then `args`. It also returns the table."""
        x, weights, table = operands
        if weights[0].ndim == 4:
            maps = gemm.half_maps(weights[0], self.transpose_weights)
        else:
            maps = [gemm.operand_map(w, PANEL) for w in weights]
        product = {
            "x": fields(x),
            "weights": (maps * 2)[: self.products],
            **self.strips.fields([table]),
            "steps": ceil_div(x.data.shape[1], PANEL),
            "columns": self.columns,
            "last_column": gemm.last_corner(self.columns, self.tiling.n // self.products),
        }
        k_major, read_once = (True, self.transpose_weights), (False, self.strips.streams_weights)
        launch = gemm.launch(
            self.tiling,
            gemm.Reading(x.data.dtype, k_major, read_once, gathers=True),
            self.strips.clusters,
            [product, *args],
            (outputs, table),
            GEMM_PRODUCTS=self.products,
            GEMM_INTERLEAVES=len(maps) < self.products,
            **constants,
        )
        return dataclasses.replace(launch, method=f"gathered {launch.method}")


def fields(x: Rows[Buffer]) -> dict[str, object]:
    """A kernel's `GatheredRows`."""
    rows, columns = x.data.shape
    sizes = {"last_row": rows - 1, "row_bytes": columns * x.data.dtype.itemsize}
    return {
        "data": x.data,
        "indices": x.indices,
        "repeats": gemm.divisor(x.k or x.indices.size // rows),
        **sizes,
    }
