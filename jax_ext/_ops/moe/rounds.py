"""`moe.experts` in bounded memory, and split over devices.

A device computes at most its capacity of choices at a time. The first round is an ordinary
computation. Any further ones run in a loop, which keeps nothing and runs again for the gradient.
"""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_ext._base.mesh_types import vary_alike
from jax_ext._ops.collectives.peers import Peers
from jax_ext._ops.expert_parallel import api
from jax_ext._ops.expert_parallel.routes import Transfer
from jax_ext._ops.moe.layer import Room
from jax_ext._ops.moe.sorting import is_held
from jax_ext._ops.overlap import costs
from jax_ext._ops.overlap.api import start

# The default capacity, over the mean. Few tokens get room for all, which takes no loop.
_SLACK, _LEAST_CAPACITY = 2, 8192
_LEAST_MICROSECONDS = 35  # For a second part's launches, and for leaving command buffers.


class Left(NamedTuple):
    """What a round has left for the next."""

    ids: jax.Array
    dropped: jax.Array
    anywhere: jax.Array  # Equal on all ranks.


class Layer(NamedTuple):
    # Of a `Room`, the tokens, their ids and weights, and the experts' arrays.
    compute: Callable[..., jax.Array]
    peers: Peers | None
    how: Transfer
    parts: int = 1
    starts: bool = False

    def run(self, ids: jax.Array, arrays: Any) -> tuple[jax.Array, Left]:
        """One round. `arrays` has the tokens, the router's weights and the experts' arrays."""
        x, weights, own = arrays
        if not self.peers:
            return self._on_one_device(x, ids, weights, own)
        how = self.how._replace(capacity=self.how.capacity and self.how.capacity // self.parts)
        # Each transfer stands before the products that it runs beside, in either pass.
        call: Any = (lambda *given: start(*given).done()) if self.starts else lambda f, *x: f(*x)
        parts = zip(*(jnp.split(y, self.parts) for y in (x, ids, weights)), strict=True)
        sent = [call(api.dispatch_with, *part, self.peers, how) for part in parts]
        likely = ids.size // self.parts
        room = Room(how.capacity or self.peers.team.size * likely, likely, has_gaps=True)
        rows = [self.compute(room, y.x, y.expert_ids, y.weights, own) for y in sent]
        sums = [call(api.combine, *pair) for pair in zip(rows, sent, strict=True)]
        return jnp.concatenate(sums), Left(
            jnp.concatenate([y.dropped_ids for y in sent]),
            sum((y.dropped for y in sent[1:]), sent[0].dropped),
            functools.reduce(jnp.logical_or, [y._overflows for y in sent]),
        )

    def _on_one_device(self, x: Any, ids: jax.Array, *rest: Any) -> tuple[jax.Array, Left]:
        capacity, is_own = self.how.capacity or ids.size, is_held(ids, self.how.held)
        is_late = is_own.sum(1, np.int32).cumsum(dtype=np.int32)[:, None] > capacity
        room = Room(capacity, min(capacity, ids.size), has_gaps=False)
        y, count = (
            self.compute(room, x, jnp.where(is_late, -1, ids), *rest),
            (is_own & is_late).sum(),
        )
        return y, Left(jnp.where(is_late, ids, -1), count.astype(np.int32), count > 0)

    def overlapped(self, arrays: Any, *, trains: bool) -> "Layer":
        """For the first round. It overlaps, and takes two parts, where that gains time."""
        (x, _, own), how = arrays, self.how
        if not (self.peers and self.peers.tuning.overlap_blocks):
            return self
        sizes = [(y.size, y.nbytes) for y in jax.tree.leaves(own)]
        elements, nbytes = map(sum, zip(*sizes, strict=True))
        products = costs.product_microseconds(
            (1 + trains) * len(x) * how.choices * elements // how.held
        )
        gain = costs.transfer_microseconds(len(x), x, self.peers, how)
        gain -= _LEAST_MICROSECONDS + costs.price_of_overlap(products, self.peers.tuning)
        # The parts are copied out and back. In training, both also write the weights' gradients.
        moved = 6 * nbytes + 8 * x.nbytes if trains else nbytes + 4 * x.nbytes
        can_halve = len(x) % 2 == 0 and (how.capacity or math.inf) >= 2 * how.choices
        halves = can_halve and gain > moved / costs.MEMORY_BYTES
        return self._replace(parts=1 + halves, starts=gain > 0)


def default_capacity(choices: int) -> int:
    return max(_SLACK * choices, _LEAST_CAPACITY)


def in_rounds(layer: Layer, ids: jax.Array, arrays: Any, drops: bool) -> Any:
    """The result, and if it `drops` the count of that."""
    # All vary alike, or a gradient's sum over another axis would stand in the loop.
    leaves, tree = cast(tuple[Any, Any], jax.tree.flatten(arrays))
    ids, *leaves = vary_alike([ids, *leaves], layer.peers.axes if layer.peers else frozenset())
    if drops:
        y, left = layer.run(ids, tree.unflatten(leaves))
        return y, left.dropped
    return _all_rounds(layer, tree, ids, *leaves), None


def _while_any_left[T](layer: Layer, left: Left, first: T, one_round: Any) -> T:
    """Adds up what `one_round(ids)` gives besides its `Left`."""

    def add(state: tuple[T, Left]) -> tuple[T, Left]:
        more, left = one_round(state[1].ids)
        return jax.tree.map(jnp.add, state[0], more), left

    if not layer.how.capacity:
        return first
    return lax.while_loop(lambda state: state[1].anywhere, add, (first, left))[0]


def _with_the_rest(layer: Layer, y: jax.Array, left: Left, arrays: Any) -> jax.Array:
    return _while_any_left(layer, left, y, lambda ids: layer.run(ids, arrays))


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _all_rounds(layer: Layer, tree: Any, ids: jax.Array, *leaves: jax.Array) -> jax.Array:
    arrays = tree.unflatten(leaves)
    return _with_the_rest(layer, *layer.overlapped(arrays, trains=False).run(ids, arrays), arrays)


def _with_gradient(layer: Layer, tree: Any, ids: jax.Array, varied: Any, fixed: Any) -> Any:
    """The leaves are in two dicts, by their positions."""

    def run(varied: dict[int, jax.Array]) -> tuple[jax.Array, Left]:
        return layer.run(ids, tree.unflatten(x for _, x in sorted((fixed | varied).items())))

    return jax.vjp(run, varied, has_aux=True)


def _forward(layer: Layer, tree: Any, ids: Any, *primals: Any) -> Any:
    varied, fixed = (
        {at: x.value for at, x in enumerate(primals) if x.perturbed == is_varied}
        for is_varied in (True, False)
    )
    arrays = tree.unflatten(x.value for x in primals)
    first = layer.overlapped(arrays, trains=True)
    y, backward, left = _with_gradient(first, tree, ids.value, varied, fixed)
    return _with_the_rest(layer, y, left, arrays), (backward, left, varied, fixed)


def _backward(layer: Layer, tree: Any, saved: Any, dy: Any) -> tuple[Any, ...]:
    backward, left, varied, fixed = saved

    def one_round(ids: jax.Array) -> tuple[Any, Left]:
        _, backward, left = _with_gradient(layer, tree, ids, varied, fixed)
        return backward(dy)[0], left

    is_zero = isinstance(dy, jax.custom_derivatives.SymbolicZero)
    found = {} if is_zero else _while_any_left(layer, left, backward(dy)[0], one_round)
    return None, *map(found.get, range(tree.num_leaves))


_all_rounds.defvjp(_forward, _backward, symbolic_zeros=True)
