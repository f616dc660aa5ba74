"""Block-scaled e4m3: `quantize`, and `matmul` with its primitive."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import ad
from jax.typing import ArrayLike, DTypeLike

from jax_ext import _types
from jax_ext._buffer import integers
from jax_ext._ops.products import fp8_kernel, ragged
from jax_ext._ops.products import groups as grouping
from jax_ext._ops.products.fp8_kernel import BLOCK
from jax_ext._ops.products.operands import (
    DType,
    as_arrays,
    ceil_div,
    default_precision,
    result_dtype,
    why_no_kernel,
)
from jax_ext._ops.products.rules import product_primitive
from jax_ext._ops.sharding.splits import Shard, Subscripts

type Block = Sequence[int]

_E4M3 = np.dtype(jnp.float8_e4m3fn)
_LARGEST = float(jnp.finfo(_E4M3).max)
_OF_ROWS, _OF_WEIGHTS = (1, BLOCK), (BLOCK, BLOCK)


class Form(NamedTuple):
    dtype: DType
    precision: str | None  # For the `lax` route.


def quantize(x: ArrayLike, block: Block = _OF_ROWS) -> tuple[jax.Array, jax.Array]:
    """Rounds to e4m3, with a float32 scale for each block: `x` is about `values * scale`.

    Args:
      x: Floats. Blocks lie in the last two dimensions, and the last ones may be short.
      block: `(1, 128)` for activations, or `(128, 128)` for weights.

    Returns:
      `(values, scales)`, as `matmul` takes them. A block's largest magnitude becomes 448.
    """
    array = jnp.asarray(*as_arrays("fp8.quantize", x=x))
    block = integers("fp8.quantize's block", block)
    if block not in (_OF_ROWS, _OF_WEIGHTS):
        raise ValueError(
            f"fp8.quantize's block is {block!r}; use {_OF_ROWS} for activations, "
            f"or {_OF_WEIGHTS} for weights"
        )
    if not jnp.issubdtype(array.dtype, np.floating):
        raise TypeError(f"fp8.quantize's x is {array.dtype}; pass floats")
    block_rank = 1 if block == _OF_ROWS else 2
    if array.ndim < block_rank:
        raise TypeError(
            f"fp8.quantize's x has shape {array.shape}, too few dimensions for {block}; reshape it"
        )
    if any(jax.typeof(array).sharding.spec.partitions[-block_rank:]):
        _types.check_whole("jax_ext.fp8.quantize", [array])
    blocks = _in_blocks(array.astype(np.float32), block)
    largest = jnp.abs(blocks).max((-3, -1), keepdims=True, initial=0)
    # A block of zeros still needs a scale that can be divided by.
    scales = jnp.maximum(largest / _LARGEST, np.finfo(np.float32).smallest_normal)
    values = _from_blocks((blocks / scales).astype(_E4M3), array.shape)
    return values, scales.reshape(_scales_shape(array.shape, block))


def matmul(
    x: tuple[ArrayLike, ArrayLike],
    w: tuple[ArrayLike, ArrayLike],
    *,
    group_sizes: ArrayLike | None = None,
    group_offset: ArrayLike | None = None,
    preferred_element_type: DTypeLike | None = None,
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
    """
    rows, row_scales = _checked_pair("x", x, _OF_ROWS)
    weights, weight_scales = _checked_pair("w", w, _OF_WEIGHTS)
    groups = grouping.checked(
        "fp8.matmul", {"x": rows, "w": weights}, "N, K", group_sizes, group_offset
    )
    _types.check_whole("jax_ext.fp8.matmul", [rows, row_scales, weights, weight_scales, *groups])
    flat = [a.reshape(math.prod(a.shape[:-1]), a.shape[-1]) for a in (rows, row_scales)]
    (result,) = fp8_p.bind(
        *_types.vary_alike([*flat, weights, weight_scales, *groups]),
        form=Form(result_dtype(preferred_element_type, jnp.bfloat16), default_precision()),
        batches=(),
        sharding=None,
    )
    return result.reshape(*rows.shape[:-1], weights.shape[-2])


def _checked_pair(argument: str, pair: Any, block: Block) -> tuple[jax.Array, jax.Array]:
    subject, fix = f"fp8.matmul's {argument}", f"use fp8.quantize({argument}, {block})"
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        raise TypeError(f"{subject} is not a pair of values and scales; {fix}")
    named = {f"{argument}[{at}]": part for at, part in enumerate(pair)}
    values, scales = map(jnp.asarray, as_arrays("fp8.matmul", **named))
    if (values.dtype, scales.dtype) != (_E4M3, np.float32):
        raise TypeError(
            f"{subject} has {values.dtype} values and {scales.dtype} scales, but they must be "
            f"{_E4M3} and float32; convert them, or {fix}"
        )
    if scales.shape != (wanted := _scales_shape(values.shape, block)):
        raise TypeError(
            f"{subject} has values of shape {values.shape}, which need scales of shape {wanted}, "
            f"not {scales.shape}; {fix}"
        )
    return values, scales


def _scales_shape(shape: tuple[int, ...], block: Block) -> tuple[int, ...]:
    return (*shape[:-2], *map(ceil_div, shape[-2:], block[-len(shape) :]))


def _in_blocks(x: jax.Array, block: Block) -> jax.Array:
    """Of shape (..., blocks down, rows, blocks across, columns), padded with zeros."""
    x = jnp.atleast_2d(x)
    *leading, down, across = _scales_shape(x.shape, block)
    extra = [(0, -side % step) for side, step in zip(x.shape[-2:], block, strict=True)]
    padded = jnp.pad(x, [(0, 0)] * len(leading) + extra)
    return padded.reshape(*leading, down, block[0], across, block[1])


def _from_blocks(blocks: jax.Array, shape: tuple[int, ...]) -> jax.Array:
    *leading, down, rows, across, columns = blocks.shape
    padded = blocks.reshape(*leading, down * rows, across * columns)
    return padded[..., : (1, *shape)[-2], : shape[-1]].reshape(shape)


def _dequantized(values: jax.Array, scales: jax.Array, block: Block) -> jax.Array:
    blocks = _in_blocks(values.astype(np.float32), block)
    return _from_blocks(blocks * scales[..., :, None, :, None], values.shape)


def _subscripts(*operands: Any, form: Form) -> Subscripts:
    """Only whole blocks can be split along with their scales. Other scales have capital letters."""
    *group, columns, inner = operands[2].shape
    n, k = (
        letter if side % BLOCK == 0 and side > BLOCK else letter.upper()
        for letter, side in [("n", columns), ("k", inner)]
    )
    g = "g" * len(group)
    letters = ["mk", f"m{k}", f"{g}nk", g + n + k]
    whole = "".join(x + x.lower() for x in (n, k) if x.isupper())
    dense = grouping.subscripts(letters, "mn", operands[4:])
    return dense._replace(whole=whole + "s" * len(group))


def _on_shard(shard: Shard, bind: Callable[..., Any], *operands: Any, form: Form, **_: Any) -> Any:
    groups = grouping.on_shard(shard, operands[4:])[0] if operands[4:] else ()
    return bind(*operands[:4], *groups, form=form)


def _results(*operands: Any, form: Form) -> list[jax.ShapeDtypeStruct]:
    x, w = operands[0], operands[2]
    return [jax.ShapeDtypeStruct((x.shape[0], w.shape[-2]), form.dtype)]


def _with_lax(*operands: jax.Array, form: Form) -> list[jax.Array]:
    x, x_scales, w, w_scales, *groups = operands
    x, w = _dequantized(x, x_scales, _OF_ROWS), _dequantized(w, w_scales, _OF_WEIGHTS)
    if not groups:
        return [jnp.matmul(x, w.T, precision=form.precision).astype(form.dtype)]
    grouped = ragged.Form(len(w), x.dtype, form.precision, transpose_weights=True)
    return [ragged.with_lax(x, w, *groups, form=grouped)[0].astype(form.dtype)]


def _why_unsupported(*operands: jax.Array, form: Form) -> str | None:
    x, w = operands[0], operands[2]
    return why_no_kernel([x, w], form.dtype, [_E4M3.name]) or grouping.why_no_table(
        math.prod(w.shape[:-2])
    )


def _with_kernel(*operands: jax.Array, form: Form) -> list[jax.Array]:
    x, x_scales, w, w_scales, *groups = operands
    return [fp8_kernel.multiply(x, x_scales, w, w_scales, groups, form.dtype)]


def _refuse_derivative(*_: object, **__: object) -> None:
    raise TypeError(
        "jax_ext.fp8.matmul has no derivative; train with jax_ext.matmul or jax_ext.ragged_dot, "
        "or give it one with jax.custom_vjp"
    )


fp8_p = product_primitive(
    "jax_ext.fp8.matmul",
    subscripts=_subscripts,
    results=_results,
    with_lax=_with_lax,
    why_unsupported=_why_unsupported,
    with_kernel=_with_kernel,
    on_shard=_on_shard,
)
ad.primitive_jvps[fp8_p] = _refuse_derivative
