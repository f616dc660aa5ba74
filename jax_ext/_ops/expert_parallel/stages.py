"""The transfers across hosts: along the rail, and within each host.

A token goes to the rank that has its own rank's place on the other host. That rank forwards it,
and on the way back adds up its host's rows.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_ext._dispatch.primitives import Results
from jax_ext._dispatch.topology import Hosts
from jax_ext._ops.collectives.peers import Peers
from jax_ext._ops.collectives.reference import Pattern
from jax_ext._ops.expert_parallel import network
from jax_ext._ops.expert_parallel.routes import Routes, Transfer, is_chosen, rank_in, rows_by_source
from jax_ext._ops.fp8 import weights as fp8
from jax_ext._ops.fp8.passes import Options

REASON = "a token crosses to each host once, and is forwarded there"


class Stages(NamedTuple):
    """Each method takes the same operation for one host."""

    hosts: Hosts
    peers: Peers
    how: Transfer

    def dispatch(
        self,
        dispatch: Callable[..., tuple[Results, Routes]],
        send: Callable[..., Results],
        x: jax.Array,
        ids: jax.Array,
        weights: jax.Array,
    ) -> tuple[Results, Routes]:
        """With room for all. The choices travel with their tokens, so nothing goes ahead."""
        (tokens, k), each, held = ids.shape, self.hosts.each, self.how.held
        chosen = is_chosen(ids, self.peers.team.size, held)
        numbers = (
            jnp.arange(each, dtype=np.int32).reshape(1, 1, 1, -1) * held
            + (ids % held + 1)[..., None, None]
        )
        own_ids = jnp.moveaxis((chosen[..., self._grid] * numbers).sum(-1, np.int32), -1, 0)
        choices = jnp.concatenate([own_ids, (own_ids > 0) * weights.view(np.int32)[None]], -1)
        choices, values, *scales = self._along_rail(
            [choices, *self._payload(x)], own_ids.any(-1), marks=True
        )
        own_ids, own_weights = choices[:, :k] - 1, choices[:, k:].view(np.float32)
        payload, near = dispatch(values, own_ids, own_weights, **self._near)
        payload = [*payload, *(send(y, near.places, near.sources, **self._near)[0] for y in scales)]

        first = jnp.asarray(self._positions)[rank_in(self.peers.team)] * tokens
        places = first + jnp.arange(tokens, dtype=np.int32)[:, None]
        sources = _renumbered(near.sources, self._grid.T.ravel(), tokens)
        return payload, near._replace(sources=sources, places=jnp.where(chosen.any(1), places, -1))

    def send(
        self, send: Callable[..., Results], x: jax.Array, places: jax.Array, sources: jax.Array
    ) -> Results:
        routes = self._forwarded(sources, len(places))
        arrived = self._along_rail(self._payload(x), self._is_on_host(places))
        return [send(y, *routes, **self._near)[0] for y in arrived]

    def fetch(
        self, fetch: Callable[..., Results], y: jax.Array, places: jax.Array, sources: jax.Array
    ) -> Results:
        shape, routes = (len(self._grid), len(places)), self._forwarded(sources, len(places))
        (sums,) = fetch(y, *routes, **self._near)
        (terms,) = self._along_rail(
            [sums.reshape(*shape, -1)], (routes[0] >= 0).any(1).reshape(shape)
        )
        terms = jnp.where(self._is_on_host(places)[..., None], terms.reshape(*shape, -1), 0)
        return [terms.astype(np.float32).sum(0).astype(y.dtype)]

    @property
    def _grid(self) -> np.ndarray:
        """The ranks, by host and by their place there."""
        return np.array(self.hosts.blocks, np.int32)

    @property
    def _positions(self) -> np.ndarray:
        """Of each rank's tokens among all that a host's ranks forward."""
        return np.argsort(self._grid.T.ravel()).astype(np.int32)

    @property
    def _near(self) -> dict[str, object]:
        """Only the rail's stage runs beside other work."""
        return {"peers": self._among(self._grid), "how": self.how._replace(fp8=False, blocks=0)}

    def _among(self, groups: np.ndarray) -> Peers:
        return self.peers._replace(team=self.peers.team._among(groups.tolist()), part_of="dispatch")

    def _payload(self, x: jax.Array) -> Results:
        if not self.how.fp8:
            return [x]
        options = Options(self.how.fp8 == "power_of_two")
        return fp8.quantized(x, "tk", ["straight"], options)["straight"]

    def _is_on_host(self, places: jax.Array) -> jax.Array:
        return (places >= 0).T[self._grid].any(1)

    def _along_rail(self, arrays: Results, wanted: jax.Array, marks: bool = False) -> Results:
        found = network.trade(arrays, wanted, self._among(self._grid.T), self.how.blocks, marks)
        return [lax.collapse(x, 0, 2) for x in found]

    def _forwarded(self, sources: jax.Array, tokens: int) -> tuple[jax.Array, jax.Array]:
        """The places and sources within the host. Its ranks know where the tokens belong."""
        rows = rows_by_source(sources, self._grid.size * tokens).reshape(-1, tokens)
        theirs = self._among(self._grid).run(Pattern.ALL_TO_ALL, rows[self._grid.T])
        return lax.collapse(theirs, 1).T, _renumbered(sources, self._positions, tokens)


def _renumbered(sources: jax.Array, ranks: np.ndarray, tokens: int) -> jax.Array:
    return jnp.where(
        sources < 0, -1, jnp.asarray(ranks)[sources // tokens] * tokens + sources % tokens
    )
