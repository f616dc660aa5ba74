"""`rms_norm`."""

import math
from numbers import Real
from typing import Any

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jax_ext._base.coercion import as_floats
from jax_ext._base.mesh_types import check_summed
from jax_ext._dispatch.inlining import join_pairs
from jax_ext._dispatch.residuals import with_named_results
from jax_ext._dispatch.sharding.explicit import not_reduced
from jax_ext._ops.rms_norm.quantizing import kind_of, with_quantizing_norms
from jax_ext._ops.rms_norm.reference import NormParams
from jax_ext._ops.rms_norm.rules import bind_norm

join_pairs(kind_of, with_quantizing_norms)


@with_named_results
def rms_norm(
    x: ArrayLike, weight: ArrayLike, *, residual: ArrayLike | None = None, eps: float = 1e-6
) -> Any:
    """`x * rsqrt(mean(x**2) + eps) * weight` along the last axis, in one kernel for each pass.

    It computes in float32, rounds to x's dtype, and has first derivatives in reverse mode.

    Args:
      x: An array of shape `(..., H)`.
      weight: The norm's scale, of shape `(H,)`.
      residual: An array of x's shape, whose dtype may be wider. The result is then a pair: the norm
        of `x + residual`, and that sum.
      eps: It must be known while tracing.
    """
    given = {"x": x, **({} if residual is None else {"residual": residual}), "weight": weight}
    rows, *rest, scale = map(not_reduced, checked("rms_norm", eps, **given))
    check_summed("rms_norm", [rows, *rest, scale])
    results = bind_norm(rows, scale, *rest, params=NormParams(float(eps)))
    return tuple(results) if rest else results[0]


def checked(operation: str, eps: Any, **arguments: Any) -> list[jax.Array]:
    """Those are x, perhaps a residual, and the weight. A residual gets the sum's dtype."""
    x, *rest, weight = arrays = as_floats(operation, **arguments)
    if x.ndim == 0 or any(y.shape != x.shape for y in rest) or weight.shape != x.shape[-1:]:
        names, shapes = (
            ", ".join(map(str, y)) for y in ([*arguments][:-1], [z.shape for z in arrays[:-1]])
        )
        raise TypeError(
            f"{operation}'s {names} and weight have shapes {shapes} and {weight.shape}, but they "
            f"must be (..., H){', the same,' * len(rest)} and (H,); reshape them"
        )
    checked_eps(operation, eps)
    common = jnp.result_type(x, *rest)
    x = x.astype(common if jax.typeof(x).weak_type else x.dtype)
    return [x, *(y.astype(common) for y in rest), weight]


def checked_eps(operation: str, eps: Any) -> float:
    if not isinstance(eps, Real):
        raise TypeError(f"{operation}'s eps is {eps!r}; pass a Python float")
    if not 0 <= float(eps) < math.inf:
        raise ValueError(f"{operation}'s eps is {eps}; use a finite number, 0 or more")
    return float(eps)
