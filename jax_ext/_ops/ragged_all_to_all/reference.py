"""The ragged all-to-all and its transpose as rounds of a plain all-to-all.

`lax.ragged_all_to_all` cannot stand in: XLA has none for the CPU, and refuses it across hosts
unless a flag is set. Its transpose also loses gradients of rows that were sent twice.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_ext import _native
from jax_ext._base.mesh_types import varying_over
from jax_ext._base.numerics import at_least_float32, ceil_div, search_sorted
from jax_ext._kernel import faults

type Vectors = Sequence[jax.Array]  # Input offsets, send sizes, output offsets, receive sizes.

# For a full array in even shares. More rounds pad less, and each makes the host wait.
_EVEN_ROUNDS = 4


class Axis(NamedTuple):
    name: Hashable
    groups: Any
    size: int
    is_vmap: bool = False  # Then JAX differentiates this code itself, which a loop would prevent.
    # In the place of lax's all-to-all. It also takes `trade`'s `rows`.
    all_to_all: Callable[[jax.Array, jax.Array | None], jax.Array] | None = None

    def trade(self, x: jax.Array, rows: jax.Array | None = None) -> jax.Array:
        """`rows` has how many rows of each chunk matter: those sent, and below those received."""
        if self.all_to_all:
            return self.all_to_all(x, rows)
        return lax.all_to_all(x, self.name, 0, 0, axis_index_groups=self.groups)


class _Runs(NamedTuple):
    """Slices of one array, laid end to end for each peer. Both have a row a peer."""

    starts: jax.Array
    sizes: jax.Array

    def rows(self, positions: jax.Array, missing: int) -> jax.Array:
        """The array's row at each position for each peer, or `missing` past the end."""
        ends = self.sizes.cumsum(1, dtype=np.int32)
        which = jax.vmap(lambda ends: search_sorted(ends, positions))(ends)
        shifts = jnp.take_along_axis(self.starts + self.sizes - ends, which, 1, mode="clip")
        return jnp.where(positions[None] < ends[:, -1:], positions[None] + shifts, missing)


def _received(slices: Vectors, axis: Axis) -> _Runs:
    _, sizes, there, _ = (vector.reshape(axis.size, -1) for vector in slices)
    return _Runs(*jnp.unstack(axis.trade(jnp.stack([there, sizes], 1)), axis=1))


def _both_ends(slices: Vectors, rows_here: int, rows_there: int, axis: Axis) -> tuple[_Runs, _Runs]:
    """What this device sends and what it receives. The kernels' slices.cuh checks the same."""
    here, sizes, there, expected = (vector.reshape(axis.size, -1) for vector in slices)
    received = _received(slices, axis)
    room = jnp.minimum(rows_here - here, rows_there - there)
    is_outside = (sizes != 0) & (
        (jnp.minimum(sizes, jnp.minimum(here, there)) < 0) | (sizes > room)
    )
    # Sorted each by themselves, the starts and ends of separate slices alternate.
    starts, ends = (
        jnp.sort(jnp.where(received.sizes > 0, x, 0), None)
        for x in (received.starts, received.starts + received.sizes)
    )
    causes = {
        _native.SLICE_OUT_OF_BOUNDS: is_outside,
        _native.OTHER_RECEIVE_SIZES: expected != received.sizes,
        _native.SLICES_OVERLAP: starts[1:] < ends[:-1],
    }
    # All devices fail alike, so that none is left waiting.
    found = lax.pmax(jnp.stack([x.any() for x in causes.values()]).astype(np.int32), axis.name)
    cause = jnp.asarray([*causes], np.int32)[found.argmax()] * found.max()
    zero = faults.check("jax_ext.ragged_all_to_all", cause)
    return _Runs(here, sizes + zero), received._replace(sizes=received.sizes + zero)


def _move(
    source: jax.Array, leaving: _Runs, target: jax.Array, arriving: _Runs, axis: Axis, *, add: bool
) -> jax.Array:
    def one_round(number: Any, target: jax.Array) -> jax.Array:
        positions = number * share + jnp.arange(share, dtype=np.int32)
        totals = jnp.stack([runs.sizes.sum(1, dtype=np.int32) for runs in (leaving, arriving)])
        counts = jnp.clip(totals - number * share, 0, share).astype(np.int32)
        rows = axis.trade(source[leaving.rows(positions, 0)], counts).astype(target.dtype)
        places = target.at[arriving.rows(positions, len(target))]
        return places.add(rows, mode="drop") if add else places.set(rows, mode="drop")

    if axis.is_vmap:
        share = len(target)
        return one_round(0, target)
    share = ceil_div(min(len(source), len(target)), _EVEN_ROUNDS * axis.size)
    longest = lax.pmax(leaving.sizes.sum(1, dtype=np.int32).max(), axis.name)
    return lax.fori_loop(np.int32(0), -(-longest // share), one_round, target)


def send(operand: jax.Array, output: jax.Array, slices: Vectors, axis: Axis) -> jax.Array:
    if not output.size:
        return output
    sent, received = _both_ends(slices, len(operand), len(output), axis)
    if not operand.size:  # No slice has rows, unless the check fails.
        return lax.select(sent.sizes.sum() == 0, output, jnp.zeros_like(output))
    return _move(operand, sent, output, received, axis, add=False)


def fetch(source: jax.Array, slices: Vectors, axis: Axis, rows: int) -> jax.Array:
    total = jnp.zeros((rows, *source.shape[1:]), at_least_float32(source.dtype))
    if total.size and source.size:
        sent, received = _both_ends(slices, rows, len(source), axis)
        total = varying_over(total, jax.typeof(source).mat.varying)
        total = _move(source, received, total, sent, axis, add=True)
    return total.astype(source.dtype)


def without_received(output: jax.Array, slices: Vectors, axis: Axis) -> jax.Array:
    """`output`, with zeros in the rows that a send overwrites."""
    starts, sizes = _received(slices, axis)
    edges = jnp.zeros(len(output) + 1, np.int32)
    for rows, step in [(starts, 1), (starts + sizes, -1)]:
        edges = edges.at[jnp.where(sizes > 0, rows, 0)].add(step)
    received = lax.broadcast_in_dim(edges.cumsum()[:-1] > 0, output.shape, [0])
    return jnp.where(received, jnp.zeros_like(output), output)
