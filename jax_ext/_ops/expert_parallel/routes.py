"""Which tokens go to which rank, and into which of its rows.

A rank's `places` has the row of each of its tokens on each rank, or -1. Its `sources` has, for each
of its rows, `rank * tokens + token`, or -1.
"""

from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_ext._dispatch.team import Team
from jax_ext._ops.collectives.peers import Peers
from jax_ext._ops.collectives.reference import Pattern


class Transfer(NamedTuple):
    """What a dispatch, its combine and their gradients have in common."""

    choices: int  # Of a token.
    held: int  # The experts of a rank.
    capacity: int | None  # The most choices that a rank takes. None is room for all.
    zero_fill: bool
    fp8: bool | Literal["power_of_two"] = False
    blocks: int = 0  # If it runs beside other work.

    def rows(self, tokens: int, ranks: int) -> int:
        return min(ranks * tokens, self.capacity or ranks * tokens)

    def likely_copies(self, ranks: int) -> float:
        """The other ranks that get a token, if it chooses evenly."""
        return (ranks - 1) * (1 - (1 - 1 / ranks) ** self.choices)


class Routes(NamedTuple):
    expert_ids: jax.Array
    weights: jax.Array
    sources: jax.Array
    places: jax.Array
    overflows: jax.Array  # Whether any rank has left choices out. It is equal on all.


def rank_in(team: Team) -> jax.Array:
    index = lax.axis_index(team._axes)
    if not team._index_groups:
        return index
    return jnp.asarray(np.argsort(np.ravel(team._index_groups)) % team.size, np.int32)[index]


def is_chosen(ids: jax.Array, ranks: int, held: int) -> jax.Array:
    """For each token, choice and rank. Rounding down keeps negative ids off rank 0."""
    return (ids // held)[..., None] == jnp.arange(ranks, dtype=np.int32).reshape(1, 1, -1)


def rows_by_source(sources: jax.Array, count: int) -> jax.Array:
    """The inverse of a list of distinct numbers below `count`, with -1 in both for none."""
    rows = jnp.full_like(sources, -1, shape=count).at[sources]
    numbers = jnp.arange(len(sources), dtype=np.int32)
    return rows.set(numbers, mode="drop", wrap_negative_indices=False)


def plan(ids: jax.Array, weights: jax.Array, peers: Peers, how: Transfer) -> Routes:
    """A rank takes tokens in the order of their sources, while all their choices there fit."""
    (tokens, k), ranks, rank = ids.shape, peers.team.size, rank_in(peers.team)
    counts = is_chosen(ids, ranks, how.held).sum(1, np.int32)
    # Of choices and of rows. XLA would fuse a plain sum into the message, as one thread's loop.
    own_ends = jnp.stack([counts, jnp.sign(counts)]).cumsum(1, np.int32)
    message = [ids, weights.view(np.int32), *[own_ends[:, -1]] * bool(how.capacity)]
    everyones = peers.run(Pattern.ALL_GATHER, jnp.concatenate([x.ravel() for x in message]))
    all_ids, all_weights, totals = jnp.split(everyones, [ids.size, 2 * ids.size], 1)

    all_ids = all_ids.reshape(ranks * tokens, k) - rank * how.held
    is_taken, is_sent = (all_ids >= 0) & (all_ids < how.held), counts > 0
    sources = jnp.arange(ranks * tokens, dtype=np.int32)
    places = rank * tokens + sources[:tokens, None]
    overflows = jnp.zeros_like(rank, bool)
    if how.capacity:
        totals = totals.reshape(ranks, 2, ranks)
        overflows = (totals[:, 0].sum(0, np.int32) > how.capacity).any()
        is_earlier = jnp.arange(ranks, dtype=np.int32)[:, None, None] < rank
        ends = (totals * is_earlier).sum(0, np.int32)[:, None] + own_ends
        is_sent &= ends[0] <= how.capacity
        is_taken &= is_taken.sum(1, np.int32).cumsum(dtype=np.int32)[:, None] <= how.capacity
    all_ids = jnp.where(is_taken, all_ids, -1)
    all_weights = jnp.where(is_taken, all_weights.reshape(all_ids.shape), 0)
    sources = jnp.where(is_taken.any(1), sources, -1)

    if (rows := how.rows(tokens, ranks)) < len(sources):
        places = ends[1] - 1
        has_row = sources >= 0
        sources = rows_by_source(jnp.where(has_row, has_row.cumsum(dtype=np.int32) - 1, -1), rows)
        all_ids, all_weights = (
            x.at[sources].get(mode="fill", fill_value=none, wrap_negative_indices=False)
            for x, none in [(all_ids, -1), (all_weights, 0)]
        )
    places = jnp.where(is_sent, places, -1)
    return Routes(all_ids, all_weights.view(np.float32), sources, places, overflows)
