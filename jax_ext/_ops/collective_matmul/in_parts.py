"""The collective matmuls across hosts: a part of the rows travels while another is multiplied.

Lowering puts each part's collective beside the others' products, as in any program.
"""

from typing import Any

import jax
import jax.numpy as jnp

from jax_ext._base.numerics import ceil_div
from jax_ext._dispatch.primitives import Results
from jax_ext._ops.collective_matmul import reference
from jax_ext._ops.collective_matmul.reference import ProductParams, as_rows
from jax_ext._ops.collectives.peers import Peers

REASON = "a part of the rows travels while another is multiplied"
# With fewer rows, a product waits for its weights.
_LEAST_ROWS, _MOST_PARTS, _ROW_MULTIPLE = 1024, 4, 8


def gather(
    x: jax.Array, w: jax.Array, *, peers: Peers, params: ProductParams, **static: Any
) -> Results:
    peers = peers._replace(part_of="all_gather_matmul")
    parts = _split(x, len(x) // params.runs, peers.team.size * len(x))
    results = (
        reference.gather_separately(part, w, peers=peers, params=params, **static) for part in parts
    )
    return [_joined(ys, peers.team.size * params.runs) for ys in zip(*results, strict=True)]


def scatter(x: jax.Array, w: jax.Array, *, peers: Peers, params: ProductParams) -> Results:
    peers = peers._replace(part_of="matmul_psum_scatter")
    parts = _split(x, len(x) // params.runs // peers.team.size, len(x))
    results = [
        reference.scatter_separately(part, w, peers=peers, params=params)[0] for part in parts
    ]
    return [_joined(results, params.runs)]


def _split(x: jax.Array, run: int, multiplied_rows: int) -> Results:
    """Each part has some of every run of rows."""
    parts = min(max(multiplied_rows // _LEAST_ROWS, 1), _MOST_PARTS)
    step = ceil_div(run, parts * _ROW_MULTIPLE) * _ROW_MULTIPLE
    return [*map(as_rows, jnp.split(x.reshape(-1, run, x.shape[1]), [*range(step, run, step)], 1))]


def _joined(parts: Results, runs: int) -> jax.Array:
    return as_rows(jnp.concatenate([x.reshape(runs, -1, x.shape[1]) for x in parts], 1))
