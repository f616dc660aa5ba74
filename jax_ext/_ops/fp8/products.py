"""`fp8.dot_general`, `fp8.einsum` and `fp8.ragged_dot`."""

import functools
import math
import string
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import NamedSharding, reshard
from jax.typing import ArrayLike, DTypeLike

from jax_ext._base.coercion import boolean
from jax_ext._base.mesh_types import check_summed
from jax_ext._base.numerics import FLOATS
from jax_ext._dispatch.residuals import named
from jax_ext._dispatch.sharding.explicit import OutSharding, sharding_of
from jax_ext._gemm import algorithms
from jax_ext._gemm import groups as grouping
from jax_ext._gemm.groups import RowGroups
from jax_ext._ops.fp8.fields import Field
from jax_ext._ops.fp8.formats import Forms
from jax_ext._ops.fp8.layer import Layer, apply
from jax_ext._ops.fp8.passes import Options
from jax_ext._ops.fp8.rules import Lettered, bind, product_gradients_p, product_p
from jax_ext._ops.fp8.weights import checked_floats, checked_weights, result_type
from jax_ext._ops.ragged_dot import api as bf16


def dot_general(
    lhs: ArrayLike,
    rhs: Any,
    dimension_numbers: lax.DotDimensionNumbers,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    *,
    out_sharding: OutSharding = None,
    power_of_two: bool = False,
) -> jax.Array:
    """`jax.lax.dot_general` of activations and weights, in fp8. So are both its gradients.

    It fits the `dot_general=` of Flax's layers.

    Args:
      lhs: The activations: bfloat16, float16 or float32.
      rhs: The weights: floats, what `quantize_weights` made of them, or frozen `(values, scales)`.
        Quantised ones are a matrix, after any batch dimensions.
      dimension_numbers: `((lhs_contracting, rhs_contracting), (lhs_batch, rhs_batch))`.
      precision: Only the `lax` route heeds it. It cannot name an algorithm.
      preferred_element_type: The result's dtype, if not the operands'.
      out_sharding: The result's sharding on an Explicit mesh. It is needed if a contracting
        dimension is split.
      power_of_two: Rounds each scale up to one.
    """
    name = "fp8.dot_general"
    x, w = checked_floats(name, "lhs", lhs), checked_weights(name, "rhs", rhs, False)
    namesake = functools.partial(
        lax.dot_general,
        dimension_numbers=dimension_numbers,
        preferred_element_type=preferred_element_type,
        out_sharding=out_sharding,
    )
    result = result_type(namesake, x, {"rhs": w})
    layer = _layer(name, result, precision, power_of_two)
    return named(f"jax_ext.{name}", _contract(layer, x, w, dimension_numbers, result.shape))


def einsum(
    subscripts: str,
    /,
    *operands: Any,
    optimize: Any = "auto",
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    out_sharding: OutSharding = None,
    power_of_two: bool = False,
) -> jax.Array:
    """`jax.numpy.einsum` of activations and weights, in that order, as a `dot_general` in fp8.

    It fits the `einsum_op=` of Flax's layers.

    Args:
      subscripts: Such as `"btd,dhk->bthk"`.
      *operands: The activations and the weights, as in `dot_general`.
      optimize: Makes no difference to one product.
      precision: As in `dot_general`.
      preferred_element_type: The result's dtype, if not the operands'.
      out_sharding: The result's sharding on an Explicit mesh. It is needed if a summed dimension
        is split.
      power_of_two: As in `dot_general`.
    """
    name = "fp8.einsum"
    if not isinstance(subscripts, str) or len(operands) != 2:
        raise TypeError(
            f"{name} takes a string, the activations and the weights, but got {len(operands)} "
            f"operands after a {type(subscripts).__name__}; write one call for each product"
        )
    x = checked_floats(name, "first operand", operands[0])
    w = checked_weights(name, "second operand", operands[1], False)
    how: Any = {"preferred_element_type": preferred_element_type, "out_sharding": out_sharding}
    result = result_type(lambda x, w: jnp.einsum(subscripts, x, w, **how), x, {"w": w})
    given, out = _explicit(subscripts, [x.ndim, len(w.shape)])

    # What one operand has alone is summed first. A side of 1 that would be repeated is no side.
    sides = [dict(zip(*pair, strict=True)) for pair in zip(given, [x.shape, w.shape], strict=True)]
    real = [
        [y for y in own if own[y] != 1 or other.get(y, 1) == 1]
        for own, other in [sides, sides[::-1]]
    ]
    a, b = ("".join(y for y in own if y in out or y in other) for own, other in [real, real[::-1]])
    x = jnp.einsum(f"{given[0]}->{a}", x) if a != given[0] else x
    if b != given[1]:
        _check_not_quantized(name, w)
        w = Forms(jnp.einsum(f"{given[1]}->{b}", w.master))

    batch = [y for y in b if y in a and y in out]
    contracted = [y for y in b if y in a and y not in out]
    made = [*batch, *(y for y in a + b if (y in a) != (y in b))]
    numbers: Any = [[[*map(own.index, some)] for own in (a, b)] for some in (contracted, batch)]
    order = [*map(out.index, made)]
    layer = _layer(name, result, precision, power_of_two)
    layer = layer._replace(sharding=_picked(layer.sharding, order))
    y = _contract(layer, x, w, numbers, [result.shape[dim] for dim in order])
    return named(f"jax_ext.{name}", y.transpose([*map(made.index, out)]))


def ragged_dot(
    lhs: ArrayLike,
    rhs: Any,
    group_sizes: ArrayLike,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    group_offset: ArrayLike | None = None,
    out_sharding: OutSharding = None,
    *,
    power_of_two: bool = False,
) -> jax.Array:
    """`jax_ext.ragged_dot` in fp8. So are both its gradients.

    Args:
      lhs: The rows, of shape `(M, K)`.
      rhs: The weights, of shape `(G, K, N)`, or what `quantize_weights` made of them. Or frozen
        `(values, scales)`, which are `(G, N, K)` as in `matmul`.
      group_sizes: As in `jax_ext.ragged_dot`.
      precision: As in `dot_general`.
      preferred_element_type: The result's dtype, if not the operands'.
      group_offset: As in `jax_ext.ragged_dot`.
      out_sharding: The result's sharding on an Explicit mesh. It is needed if K is split.
      power_of_two: As in `dot_general`.
    """
    name = "fp8.ragged_dot"
    x, w = checked_floats(name, "lhs", lhs), checked_weights(name, "rhs", rhs, True)

    def namesake(x: jax.Array, w: jax.Array) -> jax.Array:
        grouping.checked(name, {"lhs": x, "rhs": w}, "K, N", group_sizes, group_offset)
        given = group_sizes, None, preferred_element_type, group_offset, out_sharding
        return bf16.ragged_dot(x, w, *given)

    layer = _layer(name, result_type(namesake, x, {"w": w}), precision, power_of_two)
    layer = layer._replace(result=layer.result._replace(letters="mn"))
    groups = grouping.checked_groups(name, group_sizes, group_offset, "rhs", w.shape[0])
    return named(f"jax_ext.{name}", apply(layer, {"x": ("mk", x), "w": ("gkn", w)}, groups))


def _layer(name: str, result: Any, precision: lax.PrecisionLike, power_of_two: bool) -> Layer:
    if algorithms.is_algorithm(precision := algorithms.canonical(precision)):
        raise ValueError(f"{name}'s precision is {precision}, but it multiplies e4m3; pass None")
    if result.dtype.name not in FLOATS:
        raise TypeError(
            f"{name}'s preferred_element_type is {result.dtype}; use floats of 16 or 32 bits"
        )
    options = Options(boolean(f"{name}'s power_of_two", power_of_two), precision)
    field = Field("y", "tn", result.dtype)
    return Layer(name, _forward, product_gradients_p, field, sharding_of(result), options)


def _forward(layer: Layer, operands: Lettered, groups: RowGroups, _: bool) -> Any:
    return bind(product_p, operands, groups, [layer.result], layer.options, layer.sharding)["y"], {}


def _contract(layer: Layer, x: jax.Array, w: Forms, numbers: Any, shape: Sequence[int]) -> Any:
    """Tokens keep their dimensions, which a mesh may split in any way."""
    (of_x, of_w), (x_batch, w_batch) = ([[*map(int, y)] for y in pair] for pair in numbers)
    rank, first = len(w.shape), len(w_batch)
    check_summed(layer.name, [x, *jax.tree.leaves(w)])
    of_w, of_x = sorted(of_w), [y for _, y in sorted(zip(of_w, of_x, strict=True))]
    free = [dim for dim in range(rank) if dim not in (*of_w, *w_batch)]
    tokens = [dim for dim in range(x.ndim) if dim not in (*of_x, *x_batch)]
    is_transposed = [*w_batch, *free, *of_w] == [*range(rank)] and bool(free and of_w)
    sides = [free, of_w] if is_transposed else [of_w, free]
    if [w_batch, *sides] != [[*range(first)], [first], [first + 1]]:
        _check_not_quantized(layer.name, w)
        w = Forms(_merged(w.master, w_batch, sides))

    kept, stack, whole = first + len(tokens), "s" * bool(first), layer.sharding
    layer = layer._replace(
        result=layer.result._replace(letters=f"{stack}tn"),
        sharding=_picked(whole, [*range(kept), kept if free else None]),
    )
    operands = {
        "x": (f"{stack}tk", _merged(x, [*x_batch, *tokens], [of_x])),
        "w": (stack + ("nk" if is_transposed else "kn"), w),
    }
    y = apply(layer, operands, ())
    return y if len(free) == 1 else _unmerged(y, shape, kept, whole)


def _merged(x: jax.Array, kept: Sequence[int], sides: Sequence[Sequence[int]]) -> jax.Array:
    """The `kept` dimensions, and one for each of `sides`. Of those only the first stays split."""
    firsts = [*kept, *(dims[0] for dims in sides if dims)]
    if any(
        axes and dim not in firsts
        for dim, axes in enumerate(jax.typeof(x).sharding.spec.partitions)
    ):
        sharding = sharding_of(jax.typeof(x))
        x = reshard(x, _picked(sharding, [dim if dim in firsts else None for dim in range(x.ndim)]))
    shape = [
        *(x.shape[dim] for dim in kept),
        *(math.prod(x.shape[y] for y in dims) for dims in sides),
    ]
    wanted = _picked(
        sharding_of(jax.typeof(x)), [*kept, *(dims[0] if dims else None for dims in sides)]
    )
    return lax.reshape(
        x.transpose([*kept, *(y for dims in sides for y in dims)]), shape, out_sharding=wanted
    )


def _unmerged(y: jax.Array, shape: Sequence[int], kept: int, sharding: Any) -> jax.Array:
    direct = _picked(sharding, [dim if dim <= kept else None for dim in range(len(shape))])
    y = lax.reshape(y, shape, out_sharding=direct)
    return y if direct == sharding else reshard(y, sharding)


def _picked(sharding: NamedSharding | None, dims: Sequence[int | None]) -> Any:
    """For an array that has these of its dimensions, or with None a whole one."""
    if sharding is None:
        return None
    partitions = [None if dim is None else sharding.spec.partitions[dim] for dim in dims]
    return sharding.update(spec=sharding.spec.update(partitions=partitions))


def _check_not_quantized(name: str, w: Forms) -> None:
    if w.is_quantized:
        raise TypeError(
            f"{name}'s weights are quantised, so they must be one matrix after any batch "
            "dimensions, with one side contracted; reshape them before you quantise them"
        )


def _explicit(subscripts: str, ranks: Sequence[int]) -> tuple[list[str], str]:
    """The letters of the operands and of the result, from subscripts that JAX has accepted."""
    given, arrow, out = subscripts.replace(" ", "").partition("->")
    spare = "".join(x for x in string.ascii_letters if x not in subscripts)
    counts = [
        rank - len(x.replace("...", "")) for x, rank in zip(given.split(","), ranks, strict=True)
    ]
    dots = spare[: max(counts)]
    if not arrow:
        out = "..." + "".join(sorted(x for x in given if x not in ".," and given.count(x) == 1))
    operands = [
        x.replace("...", dots[len(dots) - n :])
        for x, n in zip(given.split(","), counts, strict=True)
    ]
    return operands, out.replace("...", dots)
