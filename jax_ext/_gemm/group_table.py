"""Launches ffi/kernels/groups/table.cu, which cuts groups of rows into tiles."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jax_ext._compiler.headers import KERNELS
from jax_ext._kernel.buffer import Buffer
from jax_ext._kernel.decorator import kernel
from jax_ext._kernel.launch import Builtin, Launch


class TableRequest(NamedTuple):
    """For a `GroupTable` of <jax_ext/gemm/scheduler/groups.h>. A GEMM counts its tiles in it."""

    rows: int
    held: int
    tiles_across: int
    # The product cuts groups into strips of `tile_rows`. Without those it contracts whole groups,
    # and starts with those of `long_rows` or more.
    tile_rows: int = 0
    long_rows: int = 0
    clears: bool = False  # The rows of no group get tiles too, whose results are zero.

    def fields(self) -> tuple[dict[str, object], Buffer]:
        """A kernel's `TableRequest`, and its table."""
        # A counter, the groups, the rows before and after them, and the end.
        table = Buffer((1 + self.held + 2 * self.clears + 1, 4), np.int32)
        numbers = {name: int(value) for name, value in self._asdict().items()}
        return {"table": table, "span_count": span_count(table), **numbers}, table


def span_count(table: Buffer) -> int:
    return table.shape[0] - 1


@kernel(KERNELS / "groups/table.cu", name="jax_ext_group_table")
def make_table(groups: Sequence[Buffer], *, request: TableRequest) -> Launch:
    fields, table = request.fields()
    return Builtin(
        method=f"a table of {request.held} groups",
        args=[groups[0], groups[0].size, groups[-1], fields],
        outputs=table,
        grid=1,
        block=min(request.held + -request.held % 32, 1024),
        constants={"HAS_OFFSET": len(groups) == 2},
    )
