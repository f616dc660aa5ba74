"""Launches ffi/kernels/groups/table.cu, which cuts groups of rows into tiles."""

from collections.abc import Sequence

import numpy as np

from jax_ext._compiler.headers import KERNELS
from jax_ext._kernel.buffer import Buffer
from jax_ext._kernel.decorator import kernel
from jax_ext._kernel.launch import Builtin, Launch, int_struct

_MAX_HELD = 1024  # The threads of the block that makes the table.


def why_no_table(held: int) -> str | None:
    return f"the kernel takes up to {_MAX_HELD} groups, not {held}" if held > _MAX_HELD else None


def span_count(table: Buffer) -> int:
    return table.shape[0] - 1


@kernel(KERNELS / "groups/table.cu", name="jax_ext_group_table")
def make_table(
    groups: Sequence[Buffer],
    *,
    rows: int,
    held: int,
    tiles_across: int,
    tile_rows: int = 0,
    long_rows: int = 0,
) -> Launch:
    """The `GroupTable` of <jax_ext/gemm/scheduler/groups.h>. A GEMM counts its claimed tiles in it.

    The product cuts groups into strips of `tile_rows`. Without those it contracts whole groups,
    and starts with those of `long_rows` or more.
    """
    # A counter, the groups, the rows before and after them if the product keeps rows, and the end.
    table = Buffer((1 + held + (2 if tile_rows else 0) + 1, 4), np.int32)
    problem = int_struct(
        rows=rows,
        listed_groups=groups[0].size,
        held_groups=held,
        tile_rows=tile_rows,
        tiles_across=tiles_across,
        long_rows=long_rows,
    )
    return Builtin(
        method=f"a table of {held} groups",
        args=[groups[0], groups[-1], table, problem],
        outputs=table,
        grid=1,
        block=held + -held % 32,
        constants={"HAS_OFFSET": len(groups) == 2, "CONTRACTS_ROWS": not tile_rows},
    )
