"""The transfers as plain collectives, in which every rank gets every token."""

import jax
import numpy as np

from jax_ext._dispatch.primitives import Results
from jax_ext._ops.collectives.peers import Peers
from jax_ext._ops.collectives.reference import Pattern
from jax_ext._ops.expert_parallel.routes import Transfer, rows_by_source
from jax_ext._ops.fp8.formats import OF_ROWS
from jax_ext._ops.fp8.reference import quantized
from jax_ext._ops.moe.sorting import by_choice


def send(x: jax.Array, _: jax.Array, sources: jax.Array, *, peers: Peers, how: Transfer) -> Results:
    payload = quantized(x, OF_ROWS, how.fp8 == "power_of_two") if how.fp8 else [x]
    gathered = (jax.lax.collapse(peers.run(Pattern.ALL_GATHER, y), 0, 2) for y in payload)
    return [by_choice(y, sources) for y in gathered]


def fetch(
    y: jax.Array, places: jax.Array, sources: jax.Array, *, peers: Peers, **_: object
) -> Results:
    tokens, ranks = places.shape
    rows = by_choice(y, rows_by_source(sources, places.size).reshape(ranks, tokens))
    return [peers.run(Pattern.ALL_TO_ALL, rows).astype(np.float32).sum(0).astype(y.dtype)]
