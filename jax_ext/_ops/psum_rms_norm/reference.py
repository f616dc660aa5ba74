"""The sum, the residual and the norm, one after the other."""

import jax

from jax_ext._dispatch.primitives import Results
from jax_ext._ops.collectives.peers import Peers
from jax_ext._ops.collectives.reference import Pattern
from jax_ext._ops.rms_norm.reference import normalised


def separately(
    x: jax.Array, residual: jax.Array, weight: jax.Array, *, peers: Peers, eps: float
) -> Results:
    new_residual = peers.run(Pattern.ALL_REDUCE, x).astype(residual.dtype) + residual
    return [normalised(new_residual, weight, eps, x.dtype), new_residual]
