"""The ragged all-to-all and its transpose in `lax`'s terms, for where the kernels do not run."""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_ext import _types

type Vectors = Sequence[jax.Array]  # The input offsets, the sizes and the output offsets.


class Axis(NamedTuple):
    name: Hashable
    groups: Any

    def to_receivers(self, vectors: Vectors) -> Vectors:
        """From vectors with an entry for each slice sent, those for the slices that arrive."""
        stacked = jnp.stack(vectors, 1)
        return list(
            lax.all_to_all(stacked, self.name, 0, 0, axis_index_groups=self.groups, tiled=True).T
        )

    def gather(self, x: jax.Array) -> jax.Array:
        return lax.all_gather(x, self.name, axis_index_groups=self.groups)


type Send = Callable[[jax.Array, jax.Array, Vectors, Axis], jax.Array]


def clamped(slices: Vectors, rows_here: int, rows_there: int) -> Vectors:
    """Cuts the slices to what lies within both arrays. Empty ones start at 0."""
    here, sizes, there = slices
    room = jnp.minimum(rows_here - jnp.maximum(here, 0), rows_there - jnp.maximum(there, 0))
    sizes = jnp.minimum(sizes, room)
    sent = (here >= 0) & (there >= 0) & (sizes > 0)
    return [jnp.where(sent, vector, 0) for vector in (here, sizes, there)]


def _slice_of_each_row(
    starts: jax.Array, sizes: jax.Array, rows: int
) -> tuple[jax.Array, jax.Array]:
    """Which slice holds each row, and whether any does."""
    starts = jnp.where(sizes > 0, starts, rows)
    order, row = jnp.argsort(starts), jnp.arange(rows, dtype=np.int32)
    which = order[jnp.maximum(jnp.searchsorted(starts[order], row, side="right") - 1, 0)]
    return which, (row >= starts[which]) & (row < starts[which] + sizes[which])


def _by_row(mask: jax.Array, like: jax.Array) -> jax.Array:
    return lax.broadcast_in_dim(mask, like.shape, [0])


def send(operand: jax.Array, output: jax.Array, slices: Vectors, axis: Axis) -> jax.Array:
    """With XLA's own operation, which trusts its offsets, and hangs if the sizes disagree."""
    if not (operand.size and output.size):
        return output
    here, sizes, there = clamped(slices, len(operand), len(output))
    (arriving,) = axis.to_receivers([sizes])
    return lax.ragged_all_to_all(
        operand,
        output,
        here,
        sizes,
        there,
        arriving,
        axis_name=axis.name,
        axis_index_groups=axis.groups,
    )


def send_by_gathering(
    operand: jax.Array, output: jax.Array, slices: Vectors, axis: Axis
) -> jax.Array:
    """For platforms without that operation. Every device gets every operand."""
    if not (operand.size and output.size):
        return output
    sources, sizes, starts = axis.to_receivers(clamped(slices, len(operand), len(output)))
    which, received = _slice_of_each_row(starts, sizes, len(output))
    operands = axis.gather(operand)
    sender = which // (len(sizes) // len(operands))
    row = sources[which] + jnp.arange(len(output), dtype=np.int32) - starts[which]
    rows = operands[sender, jnp.where(received, row, 0)]
    return jnp.where(_by_row(received, output), rows, output)


def without_received(output: jax.Array, slices: Vectors, axis: Axis, rows_sent: int) -> jax.Array:
    """`output`, with zeros in the rows that a send overwrites."""
    _, sizes, starts = axis.to_receivers(clamped(slices, rows_sent, len(output)))
    _, received = _slice_of_each_row(starts, sizes, len(output))
    return jnp.where(_by_row(received, output), jnp.zeros_like(output), output)


def fetch(send: Send, source: jax.Array, slices: Vectors, axis: Axis, rows: int) -> jax.Array:
    """Sends the slices back. That takes one round, unless a device sent some row twice."""
    zeros = jnp.zeros((rows, *source.shape[1:]), source.dtype)
    if not (rows and source.size):
        return zeros
    zeros = _types.varying_over(zeros, jax.typeof(source).mat.varying)
    here, sizes, there = clamped(slices, rows, len(source))
    # Slices that overlap go back one by one.
    overlapping = (
        jnp.minimum(here[:, None] + sizes[:, None], here + sizes) > jnp.maximum(here[:, None], here)
    ).sum(1) > 1
    turns = jnp.where(overlapping, jnp.cumsum(overlapping, dtype=np.int32) - 1, 0)
    back_to, sizes, back_from, their_turns = axis.to_receivers([here, sizes, there, turns])
    wide = np.float32 if source.dtype.itemsize < 4 else source.dtype

    def one_round(turn: jax.Array, total: jax.Array) -> jax.Array:
        now = [back_from, jnp.where(their_turns == turn, sizes, 0), back_to]
        return total + send(source, zeros, now, axis).astype(wide)

    rounds = lax.pmax(turns.max(), axis.name) + 1
    return lax.fori_loop(0, rounds, one_round, zeros.astype(wide)).astype(source.dtype)
