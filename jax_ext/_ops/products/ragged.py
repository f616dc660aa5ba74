"""`ragged_dot`: the primitive and its rules.

The primitive multiplies rows by their group's weights, transposed or not, or contracts two arrays
over each group's rows. That family holds its own derivatives, so none needs a copy.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import NamedSharding, PartitionSpec
from jax.typing import ArrayLike, DTypeLike

from jax_ext import _types
from jax_ext._ops.products import groups as grouping
from jax_ext._ops.products import mixed, outer_kernel, ragged_kernel
from jax_ext._ops.products.batches import Batches
from jax_ext._ops.products.groups import Groups
from jax_ext._ops.products.operands import (
    DType,
    as_arrays,
    default_precision,
    promoted,
    result_dtype,
    why_no_kernel,
)
from jax_ext._ops.products.rules import define_bilinear, product_primitive
from jax_ext._ops.sharding import explicit
from jax_ext._ops.sharding.splits import Shard, Subscripts

_KERNEL_ALGORITHMS = {"bfloat16": "BF16_BF16_F32", "float16": "F16_F16_F32"}


class Form(NamedTuple):
    held: int  # The groups of the weights, or of the result if it contracts rows.
    dtype: DType
    precision: Any = None
    transpose_weights: bool = False
    contract_rows: bool = False


def ragged_dot(
    lhs: ArrayLike,
    rhs: ArrayLike,
    group_sizes: ArrayLike,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    group_offset: ArrayLike | None = None,
    out_sharding: NamedSharding | PartitionSpec | None = None,
) -> jax.Array:
    """Multiplies each group of consecutive rows by its own matrix, as `jax.lax.ragged_dot` does.

    On a Hopper GPU, bfloat16 and float16 operands use our kernels, which accumulate in float32.

    Args:
      lhs: The rows, of shape `(M, K)`.
      rhs: The weights, of shape `(G, K, N)`.
      group_sizes: Each group's number of rows. None may be negative, nor their sum above M, or the
        run fails. Rows past the last group give zeros.
      precision: As in `lax`. It does not change a product of 16-bit operands.
      preferred_element_type: The result's dtype, if not the operands'.
      group_offset: An integer, which may be traced. `group_sizes` then lists all groups, `rhs`
        holds those from this one on, and the other groups' rows give zeros.
      out_sharding: The result's sharding on an Explicit mesh. It is needed if K is split.
    """
    x, w = promoted("ragged_dot", lhs=lhs, rhs=rhs)
    as_arrays("ragged_dot", group_sizes=group_sizes)
    groups = grouping.checked("ragged_dot", {"lhs": x, "rhs": w}, "K, N", group_sizes, group_offset)
    sharding = explicit.result_sharding("ragged_dot", grouping.like_one_group, [x, w], out_sharding)
    dtype = result_dtype(preferred_element_type, x.dtype)
    return product(x, w, groups, Form(w.shape[0], dtype, _canonical(precision)), sharding)


def _canonical(precision: lax.PrecisionLike) -> Any:
    """What `lax` makes of the argument."""
    if precision is None:
        return default_precision()
    vector = jax.ShapeDtypeStruct((1,), "float32")
    traced = jax.make_jaxpr(lambda x: lax.dot(x, x, precision=precision))(vector)
    return traced.eqns[-1].params["precision"]


def product(
    a: jax.Array,
    b: jax.Array,
    groups: Groups,
    form: Form,
    sharding: NamedSharding | None = None,
    batches: Batches = (),
) -> jax.Array:
    operands = _types.vary_alike([a, b, *groups])
    return ragged_p.bind(*operands, form=form, batches=batches, sharding=sharding)[0]


def _subscripts(a: Any, b: Any, *groups: Any, form: Form) -> Subscripts:
    if form.contract_rows:
        return grouping.subscripts(["mk", "mn"], "gkn", groups)
    return grouping.subscripts(["mk", "gnk" if form.transpose_weights else "gkn"], "mn", groups)


def _results(a: Any, b: Any, *_: Any, form: Form) -> list[jax.ShapeDtypeStruct]:
    if form.contract_rows:
        return [jax.ShapeDtypeStruct((form.held, a.shape[1], b.shape[1]), form.dtype)]
    columns = b.shape[1 if form.transpose_weights else 2]
    return [jax.ShapeDtypeStruct((a.shape[0], columns), form.dtype)]


def with_lax(a: jax.Array, b: jax.Array, *groups: jax.Array, form: Form) -> list[jax.Array]:
    """One group after another. `lax.ragged_dot` would let NaN in one's weights reach all rows."""
    a, b, dtype = mixed.widened(a, b, form.dtype)
    bounds = grouping.bounds(groups, len(a), form.held)
    rows = jnp.arange(len(a), dtype=np.int32)[:, None]

    def times(spec: str, a: jax.Array, b: jax.Array) -> jax.Array:
        y = jnp.einsum(spec, a, b, precision=form.precision, preferred_element_type=dtype)
        return y.astype(form.dtype)

    def contract_rows(span: tuple[jax.Array, jax.Array]) -> jax.Array:
        inside = (span[0] <= rows) & (rows < span[1])
        return times("mk,mn->kn", *(jnp.where(inside, x, jnp.zeros_like(x)) for x in (a, b)))

    def keep_rows(y: jax.Array, group: Sequence[jax.Array]) -> tuple[jax.Array, None]:
        first, end, weights = group
        own = times("mk,nk->mn" if form.transpose_weights else "mk,kn->mn", a, weights)
        return jnp.where((first <= rows) & (rows < end), own, y), None

    if form.contract_rows:
        return [lax.map(contract_rows, (bounds[:-1], bounds[1:]))]
    zeros = jnp.zeros_like(a, form.dtype, _results(a, b, form=form)[0].shape)
    return [lax.scan(keep_rows, zeros, (bounds[:-1], bounds[1:], b))[0]]


def _why_unsupported(a: jax.Array, b: jax.Array, *_: jax.Array, form: Form) -> str | None:
    if reason := why_no_kernel([a, b], form.dtype) or grouping.why_no_table(form.held):
        return reason
    ours = _KERNEL_ALGORITHMS[(a if a.dtype.itemsize == 2 else b).dtype.name]
    is_algorithm = isinstance(form.precision, lax.DotAlgorithm | lax.DotAlgorithmPreset)
    if is_algorithm and str(form.precision) not in ("DEFAULT", ours):
        return f"the kernel's algorithm is {ours}, not {form.precision}"
    return None


def _with_kernel(a: jax.Array, b: jax.Array, *groups: jax.Array, form: Form) -> list[jax.Array]:
    if a.dtype != b.dtype:
        wide = form._replace(dtype=np.dtype(np.float32))
        pairs = mixed.pairs_of_terms(a, b, form.precision)
        terms = [_with_kernel(*pair, *groups, form=wide)[0] for pair in pairs]
        return [sum(terms[1:], terms[0]).astype(form.dtype)]
    if form.contract_rows:
        return [outer_kernel.multiply(a, b, groups, form.held, dtype=form.dtype)]
    return ragged_kernel.multiply(
        a, [b], groups, ragged_kernel.Form(form.dtype, form.transpose_weights)
    )


def _on_shard(shard: Shard, bind: Callable[..., Any], *operands: Any, form: Form, **_: Any) -> Any:
    groups, held = grouping.on_shard(shard, operands[2:])
    return bind(*operands[:2], *groups, form=form._replace(held=held))


def _gradient(of_a: bool, form: Form) -> tuple[bool, Form]:
    plain = Form(form.held, form.dtype, form.precision)
    if form.contract_rows:
        return False, plain._replace(transpose_weights=of_a)
    if of_a:
        return True, plain._replace(transpose_weights=not form.transpose_weights)
    return form.transpose_weights, plain._replace(contract_rows=True)


ragged_p = product_primitive(
    "jax_ext.ragged_dot",
    subscripts=_subscripts,
    results=_results,
    with_lax=with_lax,
    why_unsupported=_why_unsupported,
    with_kernel=_with_kernel,
    on_shard=_on_shard,
)
define_bilinear(ragged_p, _gradient)
