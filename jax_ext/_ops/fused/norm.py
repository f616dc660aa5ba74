"""`psum_rms_norm`: the primitive and its rules."""

import functools
import math
from collections.abc import Hashable, Sequence
from numbers import Real
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.interpreters import ad
from jax.typing import ArrayLike

from jax_ext._ops.collectives.reduce import psum
from jax_ext._ops.collectives.tuning import Pattern
from jax_ext._ops.fused import norm_kernel
from jax_ext._ops.fused.rules import Peers, fused_primitive, peers_along
from jax_ext._ops.products.operands import DType, as_arrays, at_least_float32
from jax_ext._ops.rules import Results
from jax_ext._types import varying_over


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
    arguments = {"x": x, "residual": residual, "weight": weight}
    x, residual, weight = arrays = [*map(jnp.asarray, as_arrays("psum_rms_norm", **arguments))]
    for argument, array in zip(arguments, arrays, strict=True):
        if not jnp.issubdtype(array.dtype, np.floating):
            raise TypeError(f"psum_rms_norm's {argument} is {array.dtype}; pass floats")
    if x.ndim == 0 or residual.shape != x.shape or weight.shape != x.shape[-1:]:
        raise TypeError(
            f"psum_rms_norm's x, residual and weight have shapes {x.shape}, {residual.shape} and "
            f"{weight.shape}, but they must be (..., H), the same, and (H,); reshape them"
        )
    if not isinstance(eps, Real):
        raise TypeError(f"psum_rms_norm's eps is {eps!r}; pass a Python float")
    if not 0 <= eps < math.inf:
        raise ValueError(f"psum_rms_norm's eps is {eps}; use a finite number, 0 or more")

    common = jnp.result_type(x, residual)
    x, residual = x.astype(common if jax.typeof(x).weak_type else x.dtype), residual.astype(common)
    if peers := peers_along("psum_rms_norm", axis_name, arrays):
        normed, new_residual = norm_p.bind(x, residual, weight, peers=peers, eps=float(eps))
        return normed, new_residual
    new_residual = psum(x, axis_name).astype(common) + residual
    return _rms_norm(new_residual, weight, eps, x.dtype), new_residual


def _rms_norm(rows: jax.Array, weight: jax.Array, eps: float, dtype: DType) -> jax.Array:
    wide = rows.astype(at_least_float32(rows.dtype))
    scale = lax.rsqrt(jnp.square(wide).mean(-1, keepdims=True) + eps)
    return (wide * scale * jnp.broadcast_to(weight, wide.shape).astype(wide.dtype)).astype(dtype)


def _result_types(x: Any, residual: Any, weight: Any, *, peers: Peers, eps: float) -> list[Any]:
    varying = (x.mat.varying - peers.axes) | residual.mat.varying
    return [
        like.update(weak_type=False, manual_axis_type=x.mat.update(varying=axes))
        for like, axes in [(x, varying | weight.mat.varying), (residual, varying)]
    ]


def _composed(
    x: jax.Array, residual: jax.Array, weight: jax.Array, *, peers: Peers, eps: float
) -> Results:
    new_residual = peers.run(Pattern.ALL_REDUCE, x).astype(residual.dtype) + residual
    return [_rms_norm(new_residual, weight, eps, x.dtype), new_residual]


def _jvp(primals: Results, tangents: Sequence[Any], *, peers: Peers, eps: float) -> Any:
    (x, _, weight), (dx, dresidual, dweight) = primals, tangents
    normed, rows = norm_p.bind(*primals, peers=peers, eps=eps)
    terms = [] if type(dx) is ad.Zero else [peers.run(Pattern.ALL_REDUCE, dx).astype(rows.dtype)]
    terms += [] if type(dresidual) is ad.Zero else [dresidual]
    drows = jnp.zeros_like(rows)
    if terms:
        drows = varying_over(sum(terms[1:], terms[0]), jax.typeof(rows).mat.varying)
    # The backward pass then keeps the new residual alone, and not the norm's float32 steps.
    norm = jax.checkpoint(functools.partial(_rms_norm, eps=eps, dtype=x.dtype), prevent_cse=False)
    if type(dweight) is ad.Zero:
        _, dnormed = jax.jvp(lambda rows: norm(rows, weight), [rows], [drows])
    elif terms:
        _, dnormed = jax.jvp(norm, [rows, weight], [drows, dweight])
    else:
        dnormed = norm(rows, dweight)
    return [normed, rows], [dnormed, drows]


def _batch(operands: Results, dims: Sequence[Any], **params: Any) -> Any:
    if None in dims[:2] or dims[2] is not None:
        return None
    x, residual = (jnp.moveaxis(a, dim, 0) for a, dim in zip(operands[:2], dims, strict=False))
    return norm_p.bind(x, residual, operands[2], **params), [0, 0]


norm_p = fused_primitive(
    "jax_ext.psum_rms_norm",
    result_types=_result_types,
    composed=_composed,
    has_work=lambda x, *_, peers, eps: bool(peers.team.size > 1 and x.size),
    why_unsupported=norm_kernel.why_unsupported,
    with_kernel=norm_kernel.run,
    batch=_batch,
)
ad.primitive_jvps[norm_p] = _jvp
