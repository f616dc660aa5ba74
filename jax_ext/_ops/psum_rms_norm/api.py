"""`psum_rms_norm`."""

from collections.abc import Hashable

import jax
from jax.typing import ArrayLike

from jax_ext._dispatch.residuals import with_named_results
from jax_ext._ops.collectives.peers import peers_along
from jax_ext._ops.collectives.reduce import psum
from jax_ext._ops.psum_rms_norm.rules import norm_p
from jax_ext._ops.rms_norm.api import checked
from jax_ext._ops.rms_norm.reference import normalised


@with_named_results
def psum_rms_norm(
    x: ArrayLike, residual: ArrayLike, weight: ArrayLike, axis_name: Hashable, *, eps: float = 1e-6
) -> tuple[jax.Array, jax.Array]:
    """Sums `x` over the devices, adds the residual, and normalises the last axis, in one kernel.

    Args:
      x: This device's term, of shape `(..., H)`.
      residual: An array of the same shape. Its dtype may be wider.
      weight: The norm's scale, of shape `(H,)`.
      axis_name: The name of a `shard_map` or `vmap` axis, or a tuple of names.
      eps: Added to the mean square. It must be known while tracing.

    Returns:
      `(normed, new_residual)`, where `new_residual` is `psum(x) + residual`. `normed` is
      `new_residual * rsqrt(mean(new_residual**2) + eps) * weight`, computed in float32 and rounded
      to the dtype of `x`.
    """
    x, residual, weight = arrays = checked(
        "psum_rms_norm", eps, x=x, residual=residual, weight=weight
    )
    if peers := peers_along("psum_rms_norm", axis_name, arrays):
        normed, new_residual = norm_p.bind(x, residual, weight, peers=peers, eps=float(eps))
        return normed, new_residual
    new_residual = psum(x, axis_name).astype(residual.dtype) + residual
    return normalised(new_residual, weight, eps, x.dtype), new_residual
