"""Sorts a router's choices by expert, and adds each token's rows up again."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jax_ext._base.devices import multiprocessor_count
from jax_ext._base.numerics import at_least_float32, ceil_div
from jax_ext._compiler.headers import KERNELS
from jax_ext._gemm.epilogue.function import PIECE_COLUMNS
from jax_ext._gemm.group_table import TableRequest
from jax_ext._kernel.buffer import Buffer
from jax_ext._kernel.decorator import kernel
from jax_ext._kernel.launch import Builtin, Launch
from jax_ext._ops.moe.layer import Room

_MOST_EXPERTS = 8192  # Four warps' counters for so many fill the shared memory.
_MOST_COUNTERS = 4 * _MOST_EXPERTS
_MOST_COUNTS = 1 << 18  # Each block reads those of all blocks.
_BLOCK_CHOICES = 2048
_UNSORT_THREADS = 256


class Permutation(NamedTuple):
    """The order of a router's choices by expert. Only `sort` makes one.

    Attributes:
      choices: For each sorted row, the position of its choice in the flattened `expert_ids`. The
        choices of no expert come last.
      rows: For each choice its sorted row, or -1 if it has no expert. Of `expert_ids`' shape.
      group_sizes: Each expert's number of rows, as `ragged_dot` takes them.
    """

    choices: jax.Array
    rows: jax.Array
    group_sizes: jax.Array


def why_no_sort(choices: int, experts: int) -> str | None:
    if experts > _MOST_EXPERTS:
        return f"the kernel takes up to {_MOST_EXPERTS} experts, not {experts}"
    return f"the kernel takes up to 2**30 choices, not {choices}" if choices > 2**30 else None


def is_held(ids: jax.Array, experts: int) -> jax.Array:
    return (ids >= 0) & (ids < experts)


def sort_with_lax(ids: jax.Array, experts: int) -> Permutation:
    buckets = jnp.where(is_held(ids, experts), ids, experts)
    choices = jnp.argsort(buckets.ravel(), stable=True, dtype=np.int32)
    rows = jnp.argsort(choices, dtype=np.int32).reshape(ids.shape)
    sizes = jnp.zeros_like(ids, shape=experts).at[buckets].add(1, mode="drop")
    return Permutation(choices, jnp.where(buckets < experts, rows, -1), sizes)


def sort_with_kernel(
    ids: jax.Array, experts: int, requests: Sequence[TableRequest] = ()
) -> tuple[Permutation, list[jax.Array]]:
    """It also makes the tables of the products that follow."""
    most_blocks = min(multiprocessor_count(), _MOST_COUNTS // experts)
    blocks = min(ceil_div(ids.size, _BLOCK_CHOICES), most_blocks)
    warps = min(ceil_div(max(ids.size, experts + 1), 32), _MOST_COUNTERS // experts, 32)
    how = _Sort(experts, blocks, warps)
    counts = _count(ids, how=how) if blocks > 1 else None
    return _sort(ids, counts, how=how, requests=tuple(requests))


class _Sort(NamedTuple):
    experts: int
    blocks: int
    warps: int

    def launch(
        self, ids: Buffer, args: Sequence[object], outputs: object, tables: int = 0, shared: int = 0
    ) -> Launch:
        of_warp = 32 * ceil_div(ids.size, 32 * self.warps * self.blocks)
        choices = {"experts": ids, "count": ids.size, "of_warp": of_warp, "blocks": self.blocks}
        return Builtin(
            method=f"a counting sort by {self.experts} experts",
            args=[choices, *args],
            outputs=outputs,
            grid=self.blocks + tables,
            block=32 * self.warps,
            shared_memory=shared,
            constants={"EXPERTS": self.experts, "WARPS": self.warps, "TABLES": tables},
        )


@kernel(KERNELS / "moe/sort.cu", name="jax_ext_count_choices")
def _count(ids: Buffer, *, how: _Sort) -> Launch:
    counts = Buffer((how.blocks, how.experts + 1), np.int32)
    return how.launch(ids, [counts], counts)


@kernel(KERNELS / "moe/sort.cu", name="jax_ext_sort_choices")
def _sort(
    ids: Buffer, counts: Buffer | None, *, how: _Sort, requests: Sequence[TableRequest]
) -> Launch:
    results: list[Any] = [Buffer(shape, np.int32) for shape in (ids.size, ids.shape, how.experts)]
    tables = [request.fields() for request in requests]
    fields = {"requests": [x for x, _ in tables]} if tables else 0
    outputs = Permutation(*results), [table for _, table in tables]
    shared = 4 * (how.warps + 2) * (how.experts + 1)
    return how.launch(ids, [counts, *results, fields], outputs, len(tables), shared)


def by_choice(sorted_rows: jax.Array, rows: jax.Array) -> jax.Array:
    """Zeros for the choices of no expert."""
    return sorted_rows.at[rows].get(mode="fill", fill_value=0, wrap_negative_indices=False)


def is_kept(order: Permutation, room: Room | None) -> jax.Array:
    """Which rows of the pre-activations have an expert."""
    if room:
        return jnp.arange(room.rows, dtype=np.int32) < order.group_sizes.sum(dtype=np.int32)
    return order.rows.ravel() >= 0


def of_choices(values: jax.Array, order: Permutation, room: Room | None) -> jax.Array:
    """From a vector that lies as the pre-activations do, with zeros for no expert."""
    if room:
        return by_choice(values, order.rows)
    return jnp.where(order.rows >= 0, values.reshape(order.rows.shape), 0)


def unsort_with_lax(
    y: jax.Array,
    rows: jax.Array,
    weights: jax.Array | None = None,
    biases: tuple[jax.Array, jax.Array] | None = None,
) -> jax.Array:
    """`biases` has a row for each expert, and the choices' ids."""
    wide = at_least_float32(y.dtype)
    terms = by_choice(y, rows).astype(wide)
    if biases:
        terms += by_choice(*biases).astype(wide)
    if weights is not None:
        terms *= jnp.where(rows >= 0, weights, 0)[..., None].astype(wide)
    return terms.sum(-2).astype(y.dtype)


@kernel(KERNELS / "moe/unsort.cu", name="jax_ext_unsort")
def unsort_with_kernel(
    y: Buffer,
    rows: Buffer,
    weights: Buffer | None = None,
    biases: tuple[Buffer, Buffer] | None = None,
    *,
    has_gaps: bool = False,
) -> Launch:
    """The rows of `y` are whole pieces. With `has_gaps`, a token that has none is not written."""
    *tokens, k = rows.shape
    out = Buffer((*tokens, y.shape[1]), y.dtype)
    # Most choices are then another device's, so a thread needs more columns to keep memory busy.
    pieces = math.gcd(y.shape[1] // PIECE_COLUMNS, 4) if has_gaps else 1
    return Builtin(
        method=f"sums of {k} rows",
        args=[y, rows, weights, *(biases or (None, None)), out, rows.size // k, y.shape[0]],
        outputs=out,
        grid=ceil_div(out.size, pieces * PIECE_COLUMNS * _UNSORT_THREADS),
        block=_UNSORT_THREADS,
        constants={
            "T": y.dtype,
            "COLUMNS": y.shape[1],
            "K": k,
            "PIECES": pieces,
            "HAS_WEIGHTS": weights is not None,
            "HAS_BIASES": biases is not None,
            "HAS_GAPS": has_gaps,
        },
    )
