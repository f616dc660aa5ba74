"""`fp8.quantize`, `fp8.quantize_weights` and `fp8.matmul`."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jax_ext._base.coercion import as_arrays, boolean, integers
from jax_ext._base.mesh_types import check_summed
from jax_ext._base.numerics import FLOATS, default_precision, result_dtype
from jax_ext._dispatch.residuals import named
from jax_ext._dispatch.sharding.explicit import OutSharding
from jax_ext._gemm import groups as grouping
from jax_ext._ops.fp8 import reference, weights
from jax_ext._ops.fp8.fields import Field
from jax_ext._ops.fp8.formats import OF_ROWS, OF_WEIGHTS, Block, Weights, checked_pair
from jax_ext._ops.fp8.passes import Options
from jax_ext._ops.fp8.rules import bind, product_p


def quantize(
    x: ArrayLike, block: Block = (1, 128), *, power_of_two: bool = False
) -> tuple[jax.Array, jax.Array]:
    """Rounds to e4m3, with a float32 scale for each block: `x` is about `values * scale`.

    Args:
      x: Floats. Blocks lie in the last two dimensions, and the last ones may be short.
      block: `(1, 128)` for activations, or `(128, 128)` for weights.
      power_of_two: Rounds each scale up to one.

    Returns:
      `(values, scales)`, as `matmul` takes them. A block's largest magnitude becomes 448, or with
      powers of two more than half of that.
    """
    array = jnp.asarray(*as_arrays("fp8.quantize", x=x))
    block = integers("fp8.quantize's block", block)
    if block not in (OF_ROWS, OF_WEIGHTS):
        raise ValueError(
            f"fp8.quantize's block is {block!r}; use {OF_ROWS} for activations, "
            f"or {OF_WEIGHTS} for weights"
        )
    if not jnp.issubdtype(array.dtype, np.floating):
        raise TypeError(f"fp8.quantize's x is {array.dtype}; pass floats")
    if array.ndim < (1 if block == OF_ROWS else 2):
        raise TypeError(
            f"fp8.quantize's x has shape {array.shape}, too few dimensions for {block}; reshape it"
        )
    check_summed("fp8.quantize", [array])
    array = array if array.dtype.name in FLOATS else array.astype(np.float32)
    how = block, boolean("fp8.quantize's power_of_two", power_of_two)
    # A kernel is built for one shape.
    run = reference.quantized if any(map(jax.export.is_symbolic_dim, array.shape)) else _quantize
    values, scales = run(array, *how)
    return named("jax_ext.fp8.quantize", (values, scales))


@functools.partial(jax.custom_jvp, nondiff_argnums=(1, 2))
def _quantize(x: jax.Array, block: Block, power_of_two: bool) -> Any:
    letters = "tk" if block == OF_ROWS else "skn"
    return weights.quantized(x, letters, ["straight"], Options(power_of_two))["straight"]


@_quantize.defjvp
def _(block: Block, power_of_two: bool, primals: Any, tangents: Any) -> Any:
    return jax.jvp(lambda x: reference.quantized(x, block, power_of_two), primals, tangents)


def quantize_weights(w: ArrayLike, *, power_of_two: bool = False) -> Weights:
    """Quantises weights once, for all the products of a step and both their gradients.

    Args:
      w: Floats, whose last two dimensions are a matrix.
      power_of_two: As in `quantize`.

    Returns:
      A pytree that stands for `w` wherever a layer takes fp8 weights. It is no parameter: update
      `w`, and call this again.
    """
    master = weights.checked_floats("fp8.quantize_weights", "w", w)
    if master.ndim < 2:
        raise TypeError(f"fp8.quantize_weights's w has shape {master.shape}; pass a matrix")
    check_summed("fp8.quantize_weights", [master])
    options = Options(boolean("fp8.quantize_weights's power_of_two", power_of_two))
    both = weights.quantized(lax.stop_gradient(master), "skn", ["straight", "transposed"], options)
    return Weights(master, **both, sides=master.shape[-2:])


def matmul(
    x: tuple[ArrayLike, ArrayLike],
    w: tuple[ArrayLike, ArrayLike],
    *,
    group_sizes: ArrayLike | None = None,
    group_offset: ArrayLike | None = None,
    preferred_element_type: DTypeLike | None = None,
    out_sharding: OutSharding = None,
) -> jax.Array:
    """The product `x @ w.T` of block-scaled operands. It has no derivative.

    Args:
      x: `(values, scales)` in blocks of `(1, 128)`. The values have shape `(..., K)`, or with
        groups `(M, K)`.
      w: `(values, scales)` in blocks of `(128, 128)`. The values have shape `(N, K)`, or with
        groups `(G, N, K)`: a checkpoint's `weight` and `weight_scale_inv`, as they are stored.
      group_sizes: Makes the product grouped, as in `ragged_dot`.
      group_offset: As in `ragged_dot`.
      preferred_element_type: The result's dtype, if not bfloat16.
      out_sharding: The result's sharding on an Explicit mesh. It is needed if K is split.
    """
    rows = checked_pair("fp8.matmul", "x", x, OF_ROWS)
    matrices = checked_pair("fp8.matmul", "w", w, OF_WEIGHTS)
    values = {"x": rows.values, "w": matrices.values}
    groups = grouping.checked("fp8.matmul", values, "N, K", group_sizes, group_offset)
    sharding = grouping.product_sharding(
        "fp8.matmul", rows.values, matrices.values, bool(groups), out_sharding, transpose_b=True
    )
    tokens, stack = ("m", "g") if groups else ("t", "")
    found = bind(
        product_p,
        {"x": (f"{tokens}k", rows), "w": (f"{stack}nk", matrices)},
        groups,
        [Field("y", f"{tokens}n", result_dtype(preferred_element_type, jnp.bfloat16))],
        Options(precision=default_precision()),
        sharding,
    )
    return named("jax_ext.fp8.matmul", found["y"])
