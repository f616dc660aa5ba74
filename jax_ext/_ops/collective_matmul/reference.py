"""The collective matmuls as a collective and a product, one after the other."""

import jax
from jax import lax

from jax_ext._dispatch.primitives import Results
from jax_ext._gemm.dense import DenseParams
from jax_ext._ops.collectives.peers import Peers
from jax_ext._ops.collectives.reference import Pattern
from jax_ext._ops.matmul.reference import MatmulParams
from jax_ext._ops.matmul.rules import bind_matmul


def as_rows(x: jax.Array) -> jax.Array:
    return lax.collapse(x, 0, x.ndim - 1)


def product(x: jax.Array, w: jax.Array, params: DenseParams) -> jax.Array:
    weights = "nk" if params.transpose_b else "kn"
    return bind_matmul(x, w, MatmulParams("mk", weights, "mn", params.dtype, params.precision))


def all_gathered(x: jax.Array, peers: Peers) -> jax.Array:
    return as_rows(peers.run(Pattern.ALL_GATHER, x))


def scattered(x: jax.Array, peers: Peers) -> jax.Array:
    ranks = peers.team.size
    return peers.run(Pattern.REDUCE_SCATTER, x.reshape(ranks, len(x) // ranks, x.shape[1]))


def gather_separately(
    x: jax.Array, w: jax.Array, *, peers: Peers, params: DenseParams, keep_rows: bool
) -> Results:
    gathered = all_gathered(x, peers)
    return [product(gathered, w, params), gathered][: 1 + keep_rows]


def scatter_separately(
    x: jax.Array, w: jax.Array, *addends: jax.Array, peers: Peers, params: DenseParams
) -> Results:
    return [scattered(sum(addends, product(x, w, params)), peers)]
