"""`moe.dispatch` and `moe.combine`."""

import dataclasses
import math
from collections.abc import Hashable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jax_ext._base.coercion import as_arrays, boolean, integer
from jax_ext._base.mesh_types import check_whole
from jax_ext._dispatch.residuals import named
from jax_ext._ops.collectives.leaves import AxisIndexGroups, split_axes
from jax_ext._ops.collectives.peers import Peers, peers_along
from jax_ext._ops.expert_parallel.routes import Transfer, is_chosen
from jax_ext._ops.expert_parallel.rules import bind_dispatch, bind_fetch
from jax_ext._ops.fp8 import mlp as in_fp8
from jax_ext._ops.fp8.formats import Tokens
from jax_ext._ops.moe import arguments
from jax_ext._ops.overlap.api import started


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Dispatched:
    """What has arrived on a device. Under `jit`, a field that is not used costs nothing.

    Attributes:
      x: The tokens, of shape `(rows, H)`, with zeros in the empty rows. With `fp8`, `fp8.Tokens`.
      expert_ids: Of shape `(rows, k)`, counted from this device's first expert. A choice of any
        other is -1, and so is all of an empty row.
      weights: In float32 and of the same shape, with 0 for those.
      sources: For each row `rank * tokens + token`, or -1 if it is empty.
      dropped: How many of this device's own choices did not fit `capacity`.
      dropped_ids: Their ids in `expert_ids`' shape, with -1 for the rest, for a further dispatch.
    """

    x: Any
    expert_ids: jax.Array
    weights: jax.Array
    sources: jax.Array
    dropped: jax.Array
    dropped_ids: jax.Array
    _places: jax.Array
    _overflows: jax.Array
    _static: tuple[Peers, Transfer] = dataclasses.field(metadata={"static": True})


def dispatch(
    x: ArrayLike,
    expert_ids: ArrayLike,
    weights: ArrayLike,
    experts: int,
    axis_name: Hashable,
    *,
    capacity: int | None = None,
    fp8: in_fp8.Fp8 = False,
    zero_fill: bool = True,
    axis_index_groups: AxisIndexGroups = None,
) -> Dispatched:
    """Sends each token once to every device that holds any of its experts, inside `shard_map`.

    Args:
      x: This device's tokens, of shape `(..., H)`.
      expert_ids: Integers of shape `(..., k)`. One outside the experts goes nowhere.
      weights: Floats of the same shape.
      experts: How many there are in all. Each device holds an equal run of them, in rank order.
      axis_name: As for `psum`.
      capacity: The most choices that a device takes, and so the most rows. Those of lower ranks and
        earlier tokens come first, and the rest are dropped. By default nothing is, and there is
        a row for every token of every rank.
      fp8: Quantises the tokens as it sends them, as `experts` would. The gradient passes unchanged.
      zero_fill: With False the empty rows are undefined, here and in the gradient of `combine`.
        That saves their time, and `experts` never reads them.
      axis_index_groups: As for `psum`, of equal sizes.
    """
    name = "moe.dispatch"
    (tokens,) = map(jnp.asarray, as_arrays(name, x=x))
    ids = arguments.local_ids(name, expert_ids, None)
    arguments.check_floats(name, tokens)
    arguments.check_tokens(name, tokens, ids.shape)
    shares = arguments.router_weights(name, weights, ids.shape)
    peers = peers_of(name, axis_name, [tokens, ids, shares], axis_index_groups)
    count, ranks = integer(f"{name}'s experts", experts), peers.team.size
    if not 0 < count < 2**31 or count % ranks:
        raise ValueError(
            f"{name}'s experts is {count}; pass their number on all {ranks} devices together, "
            f"a multiple of {ranks}"
        )
    in_fp8.is_wanted(name, fp8)
    how = Transfer(
        ids.shape[-1],
        count // ranks,
        arguments.capacity(name, capacity, ids.shape, ranks),
        boolean(f"{name}'s zero_fill", zero_fill),
        fp8,
    )
    return dispatch_with(tokens, ids, shares, peers, how)


def peers_of(name: str, axis_name: Hashable, arrays: Any, groups: AxisIndexGroups) -> Peers:
    is_meshs = not split_axes(axis_name)[1]
    if not (peers := is_meshs and peers_along(name, axis_name, arrays, groups)):
        raise ValueError(
            f"{name}'s axis_name is {axis_name!r}; pass axes of an enclosing shard_map, and none "
            "of a vmap"
        )
    return peers


def dispatch_with(
    x: jax.Array, ids: jax.Array, weights: jax.Array, peers: Peers, how: Transfer
) -> Dispatched:
    leading, ranks = ids.shape[:-1], peers.team.size
    flat = [y.reshape(math.prod(leading), y.shape[-1]) for y in (x, ids, weights)]
    # JAX's checks would find what was left in the empty rows.
    is_checked = jax.config.jax_debug_nans or jax.config.jax_debug_infs
    how = how._replace(zero_fill=how.zero_fill or is_checked)
    payload, routes = named("jax_ext.moe.dispatch", bind_dispatch(*flat, peers=peers, how=how))
    is_left = (is_chosen(flat[1], ranks, how.held) & (routes.places < 0)[:, None]).any(-1)
    return Dispatched(
        Tokens(*payload) if how.fp8 else payload[0],
        *routes[:3],
        dropped=is_left.sum(dtype=np.int32),
        dropped_ids=jnp.where(is_left, flat[1], -1).reshape(ids.shape),
        _places=routes.places.reshape(*leading, ranks),
        _overflows=routes.overflows,
        _static=(peers, how),
    )


def combine(y: ArrayLike, dispatched: Dispatched) -> jax.Array:
    """Brings each row back to its token's device, and adds them up there in float32.

    Args:
      y: Floats of shape `(rows, N)`, as `experts` gives them. The empty rows are not read.
      dispatched: From `dispatch`. The result has its tokens' shape, with N columns.
    """
    name = "moe.combine"
    if not isinstance(dispatched, Dispatched):
        kind = type(dispatched).__name__
        raise TypeError(f"{name}'s dispatched is a {kind}; pass the result of moe.dispatch")
    (rows,) = map(jnp.asarray, as_arrays(name, y=y))
    arguments.check_floats(name, rows)
    places, sources, (peers, how) = dispatched._places, dispatched.sources, dispatched._static
    tokens = math.prod(places.shape[:-1])
    if sources.shape != (how.rows(tokens, peers.team.size),) or places.shape[-1] != peers.team.size:
        raise TypeError(f"{name}'s dispatched has changed its shapes; pass it as dispatch gave it")
    if rows.shape[:-1] != sources.shape:
        raise TypeError(
            f"{name}'s y has shape {rows.shape}, but must be a matrix with the {sources.size} rows "
            "of dispatched.x"
        )
    check_whole(name, [rows])
    flat = places.reshape(tokens, peers.team.size)
    (sums,) = bind_fetch(rows, flat, sources, peers=peers, how=how)
    return named(f"jax_ext.{name}", sums.reshape(*places.shape[:-1], rows.shape[1]))


dispatch_start = started(dispatch)
combine_start = started(combine)
